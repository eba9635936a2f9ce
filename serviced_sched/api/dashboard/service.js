// The page of one service: its figures, runs, instances, logs, versions and events, and the changes that it offers.

import { ApiError, call } from "./api.js";
import { ChangeDialog } from "./change.js";
import { byId, el, fill, set } from "./dom.js";
import { imageName, keyOf, number, pluralise, slotName, time } from "./format.js";
import { drawEventList, healthOf, pendingServices } from "./lists.js";
import { LogPanel } from "./logs.js";
import { MAX_ROWS, badge, excerpt, notice, remark, swatch, withCodeSpans } from "./parts.js";
import { Poller } from "./poller.js";
import { MAX_RUNS, drawRuns } from "./runs.js";
import { drawTile, outOf } from "./summary.js";
import { drawTable } from "./table.js";
import { RESOURCES, USE_INTERVAL, describeAllowance, describeGaps, missing, totalOf, useMeter } from "./use.js";

const STATE_INTERVAL = 5000; // It also loads whenever the overview has news of the service.
const MAX_EVENTS = 50;
const CALM_AUTOSCALE_STATES = ["steady", "surplus", "measuring", "inactive"];

export class ServicePage {
  key = null;

  #cluster;
  #identity;
  #state = null; // the service's row, its instances, its versions and its runs
  #stateError = null;
  #use = null; // the rows of `stats`
  #useError = null;
  #events = [];
  #pollers = [];
  #logs = new LogPanel();
  #change = new ChangeDialog(() => byId("service-title").focus());

  constructor() {
    byId("service").addEventListener("click", ({ target }) => {
      const { change, version, run } = target.closest("button")?.dataset ?? {};
      if (run) this.#logs.showRun(run, { focus: true });
      if (change) this.#change.open(change, this.key, this.#state, Number(version));
    });
  }

  /** Shows this service, or with null stops loading anything. */
  open(key) {
    this.key = key;
    this.#state = this.#stateError = this.#use = this.#useError = null;
    this.#events = [];
    this.#change.close();
    this.#logs.open(key);
    for (const poller of this.#pollers.splice(0)) poller.stop();
    if (!key) return;
    const update = (change) => (value) => {
      change(value);
      this.#draw();
    };
    let cursor = "0.0";
    this.#pollers = [
      new Poller(
        STATE_INTERVAL,
        (signal) => loadState(key, signal),
        update((state) => ([this.#state, this.#stateError] = [state, null])),
        update((error) => (this.#stateError = error)),
      ),
      new Poller(
        USE_INTERVAL,
        (signal) => call("stats", { query: { service: key }, signal }),
        update((rows) => ([this.#use, this.#useError] = [rows, null])),
        update((error) => ([this.#use, this.#useError] = [null, error])),
      ),
      new Poller(
        STATE_INTERVAL,
        (signal) => call("events", { query: { after: cursor }, signal }),
        update((answer) => {
          const own = answer.events.filter((event) => isAbout(key, event));
          [cursor, this.#events] = [answer.cursor, [...own.reverse(), ...this.#events].slice(0, MAX_EVENTS)];
        }),
        () => {}, // The notice at the top of the page says when the agent does not answer.
      ),
    ];
    this.#draw();
  }

  show(cluster, identity) {
    const hasNews = this.key && this.#cluster && newsOf(this.key, cluster) !== newsOf(this.key, this.#cluster);
    [this.#cluster, this.#identity] = [cluster, identity];
    if (hasNews) for (const poller of this.#pollers) poller.wake();
    this.#draw();
  }

  #draw() {
    if (!this.key || !this.#cluster) return;
    const [key, summary, error] = [this.key, this.#cluster.services.get(this.key), this.#stateError];
    const isGone = [400, 403, 404].includes(error?.status);
    const state = isGone ? null : this.#state;
    const mayChange = Boolean(state) && this.#identity.role !== "viewer";
    const health = state && summary && healthOf(summary, pendingServices(this.#cluster));
    fill(byId("service-title"), summary && swatch(key), key);
    fill(byId("service-health"), health && badge(health));
    fill(
      byId("service-notices"),
      error?.status > 0 && notice("bad", withCodeSpans(error.message)),
      state ? serviceNotices(state.service, summary) : !error && notice("idle", "Loading…"),
    );
    byId("service-body").hidden = !state;
    byId("service-actions").hidden = !mayChange;
    if (!state) return;
    byId("open-scale").hidden = Boolean(state.service.batch) || !Number.isInteger(state.service.instances);
    byId("open-restart").hidden = Boolean(state.service.batch?.schedule);
    byId("open-rollback").hidden = state.versions.length < 2;
    drawFigures(state, this.#use, this.#useError);
    drawRuns(state);
    drawInstances(state, this.#use ?? []);
    drawVersions(state.versions, mayChange);
    drawEventList(byId("service-events"), this.#events);
    this.#logs.show(state);
  }
}

/** Returns a string that other services do not change, so that a busy cluster causes no more requests. */
function newsOf(key, { services, events }) {
  return JSON.stringify([services.get(key), events.find((event) => isAbout(key, event))]);
}

const isAbout = (key, event) => event.service !== null && keyOf(event) === key;

async function loadState(key, signal) {
  const [[service], instances, versions, runs] = await Promise.all([
    call("services", { query: { service: key }, signal }),
    call("instances", { query: { service: key, limit: MAX_ROWS + 1 }, signal }),
    call(`services/${encodeURIComponent(key)}/history`, { signal }),
    call("runs", { query: { service: key, limit: MAX_RUNS }, signal }),
  ]);
  if (!service) throw new ApiError(404, `${key} is a run; open its service instead`);
  return { service, instances, versions, runs };
}

function serviceNotices({ stalled, failure, rolled_back: rolledBack, held, autoscale }, summary) {
  const { done, total } = summary?.rollout ?? {};
  return [
    (stalled || failure) && notice("bad", stalled && el("b", "The update has stalled: "), withCodeSpans(stalled || failure)),
    rolledBack && notice("warn", el("b", "Rolled back: "), withCodeSpans(rolledBack)),
    held && notice("warn", withCodeSpans("It is held, so nothing is started, stopped or moved until `release`.")),
    summary?.rollout && !stalled && notice("info", total ? `Updating: ${number(done)} of ${number(total)} done.` : "An update is waiting to start."),
    autoscale && autoscaleNotice(autoscale),
  ];
}

function autoscaleNotice({ min_instances: least, max_instances: most, target, state, reason, last_change: change, changed }) {
  const sentences = [
    `from ${number(least)} to ${number(most)} instances, aiming at ${target}.`,
    reason ? `State: ${state} (${reason}).` : `State: ${state}.`,
    change && `Last change (${time(changed)}): ${change}.`,
  ];
  return notice(CALM_AUTOSCALE_STATES.includes(state) ? "info" : "warn", el("b", "Autoscaled "), withCodeSpans(sentences.filter(Boolean).join(" ")));
}

function drawFigures({ service }, use, error) {
  const { schedule, timezone, next_run: next } = service.batch ?? {};
  fill(byId("service-ready-title"), schedule ? "Next run, in your time zone" : service.batch ? "Tasks done" : "Instances ready");
  if (schedule) drawTile("service-ready", next ? time(next) : el("span.quiet", "none"), el("span.quiet", el("code", schedule), ` in ${timezone}`));
  else drawTile("service-ready", outOf(service.ready, service.wanted), el("span.quiet", `in pool ${service.pool}`));
  drawTile("service-version", number(service.version), excerpt(imageName(service)));
  const total = use?.length ? totalOf(use) : null;
  for (const resource of RESOURCES) {
    const used = total?.[resource.name] ?? null;
    const unit = resource.name === "cpu" && el("span.quiet", " cores");
    const why = error ? "cannot be loaded" : use ? "nothing runs" : "loading";
    drawTile(
      `service-${resource.name}`,
      used === null ? missing() : [resource.inWords(used), unit],
      el("span.quiet", total ? describeAllowance(total, resource) : why),
      total && describeGaps(total) && el("span.toned.warn", describeGaps(total)),
    );
  }
}

function drawInstances({ service, instances }, use) {
  byId("service-instances").hidden = Boolean(service.batch) && !instances.length;
  const useById = new Map(use.map((row) => [row.id, row]));
  const rows = instances.slice(0, MAX_ROWS).map((instance) => ({ ...instance, use: useById.get(instance.id) }));
  const figure = (resource) => ({ use: row }) => {
    if (!row || row[resource.name] === null) return missing(row?.reason);
    return el("span.gauge", el("span", resource.inWords(row[resource.name])), useMeter(row, resource.name), remark(describeAllowance(row, resource)));
  };
  const columns = {
    Instance: (row) => el("b", `${row.service}/${row.index}`),
    Host: (row) => row.host ?? el("span.quiet", "none yet"),
    State: (row) => [badge(row.state === "running" && row.health === "unhealthy" ? row.health : row.state), excerpt(describeInstance(row))],
    Started: (row) => [row.started_at && el("span", time(row.started_at)), row.restarts > 0 && remark(pluralise(row.restarts, "restart"))],
    "CPU, measured": figure(RESOURCES[0]),
    "Memory, measured": figure(RESOURCES[1]),
  };
  drawTable(byId("instances"), columns, rows, (row) => row.id ?? slotName(row));
  const isCut = instances.length > MAX_ROWS;
  fill(byId("instances-note"), isCut ? withCodeSpans(`These are the first ${MAX_ROWS}; \`ps\` and \`stats\` list them all.`) : !rows.length && "No instances.");
}

function describeInstance({ reason, outdated, oom_killed: oomKilled, state, use }) {
  const facts = [state === "running" && use?.reason, oomKilled && "last killed for lack of memory", outdated && "to be replaced"];
  return reason || facts.filter(Boolean).join(" · ");
}

function drawVersions(versions, mayChange) {
  const rollBack = ({ version }) => set(el("button.plain", "Roll back"), {
    "data-change": "rollback",
    "data-version": version,
    "aria-label": `Roll back to version ${version}`,
  });
  const columns = {
    Version: (row) => el("b", number(row.version)),
    Applied: (row) => time(row.applied),
    Change: (row) => [el("span", imageName(row)), excerpt([row.note, row.fields.length && `changed ${row.fields.join(", ")}`].filter(Boolean).join(" · "))],
    _Action: (row) => (row.current ? badge("current", "info") : mayChange && rollBack(row)),
  };
  drawTable(byId("versions"), columns, versions.toReversed(), (row) => String(row.version));
}
