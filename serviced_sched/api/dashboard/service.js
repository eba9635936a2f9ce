// The page of one service: its figures, instances, logs, versions and events, and the changes that it offers.

import { call } from "./api.js";
import { ChangeDialog } from "./change.js";
import { byId, el, fill, set } from "./dom.js";
import { number, pluralise, slotName, time } from "./format.js";
import { drawEventList, healthOf, pendingServices } from "./lists.js";
import { LogPanel } from "./logs.js";
import { MAX_ROWS, badge, excerpt, notice, remark, swatch, withCodeSpans } from "./parts.js";
import { Poller } from "./poller.js";
import { drawTile, outOf } from "./summary.js";
import { drawTable } from "./table.js";
import { RESOURCES, USE_INTERVAL, describeAllowance, describeGaps, missing, totalOf, useMeter } from "./use.js";

const STATE_INTERVAL = 10000; // It also loads whenever the overview changes.
const MAX_EVENTS = 50;

export class ServicePage {
  key = null;

  #cluster;
  #identity;
  #state = null; // the service's row, its instances and its versions
  #stateError = null;
  #use = null; // the rows of `stats`
  #useError = null;
  #events = [];
  #pollers = [];
  #logs = new LogPanel();
  #change = new ChangeDialog(() => byId("service-title").focus());

  constructor() {
    byId("service").addEventListener("click", ({ target }) => {
      const { change, version } = target.closest("[data-change]")?.dataset ?? {};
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
        null,
        (signal) => call("events", { query: { after: cursor }, signal }),
        update((answer) => {
          const own = answer.events.filter((event) => `${event.app}.${event.service}` === key);
          [cursor, this.#events] = [answer.cursor, [...own.reverse(), ...this.#events].slice(0, MAX_EVENTS)];
        }),
        () => {}, // The notice at the top of the page says when the agent does not answer.
      ),
    ];
    this.#draw();
  }

  show(cluster, identity) {
    [this.#cluster, this.#identity] = [cluster, identity];
    for (const poller of this.#pollers) poller.wake();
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
    byId("open-scale").hidden = !Number.isInteger(state.service.instances);
    byId("open-rollback").hidden = state.versions.length < 2;
    drawFigures(state, this.#use, this.#useError);
    drawInstances(state, this.#use ?? []);
    drawVersions(state.versions, mayChange);
    drawEventList(byId("service-events"), this.#events);
    this.#logs.show(state.instances);
  }
}

async function loadState(key, signal) {
  const [[service], instances, versions] = await Promise.all([
    call("services", { query: { service: key }, signal }),
    call("instances", { query: { service: key, limit: MAX_ROWS + 1 }, signal }),
    call(`services/${encodeURIComponent(key)}/history`, { signal }),
  ]);
  return { service, instances, versions };
}

function serviceNotices({ stalled, failure, rolled_back: rolledBack, held }, summary) {
  const { done, total } = summary?.rollout ?? {};
  return [
    (stalled || failure) && notice("bad", withCodeSpans(stalled || failure)),
    rolledBack && notice("warn", el("b", "Rolled back: "), withCodeSpans(rolledBack)),
    held && notice("warn", withCodeSpans("It is held, so nothing is started, stopped or moved until `release`.")),
    summary?.rollout && notice("info", total ? `Updating: ${number(done)} of ${number(total)} done.` : "An update is waiting to start."),
  ];
}

function drawFigures({ service }, use, error) {
  drawTile("service-ready", outOf(service.ready, service.wanted), el("span.quiet", `in pool ${service.pool}`));
  drawTile("service-version", number(service.version), excerpt(service.image));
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

function drawInstances({ instances }, use) {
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
  const gap = state === "running" && use?.reason;
  return [reason || gap, oomKilled && !reason && "last killed for lack of memory", outdated && "to be replaced"].filter(Boolean).join(" · ");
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
    Change: (row) => [el("span", row.image), excerpt([row.note, row.fields.length && `changed ${row.fields.join(", ")}`].filter(Boolean).join(" · "))],
    _Action: (row) => (row.current ? badge("current", "info") : mayChange && rollBack(row)),
  };
  drawTable(byId("versions"), columns, versions.toReversed(), (row) => String(row.version));
}
