// One host: what it runs, and what its loss or its drain would do.

import { LatestRequest, call } from "./api.js";
import { afterMoves, isCritical, isDown, placementFingerprint } from "./cluster.js";
import { byId, el, fill, set } from "./dom.js";
import { pluralise, slotName } from "./format.js";
import { pollNow } from "./live.js";
import { badge, firstRows, instanceRow, meter, notice, remark, withCodeSpans } from "./parts.js";
import { Poller } from "./poller.js";
import { RESOURCES, USE_INTERVAL, describeGaps } from "./use.js";

const MAX_WARNINGS = 3;
const RETRY_INTERVAL = 2000;

const PREVIEWS = {
  loss: {
    request: (name) => ["plan", { body: { without: [name] } }],
    read: lossOutcome,
    state: () => "lost",
    moved: "would start again elsewhere",
    stuck: "would have nowhere to go",
  },
  drain: {
    request: (name) => [`hosts/${encodeURIComponent(name)}/drain`, { body: { dry_run: true } }],
    read: ({ moves, stops, blocked, warnings }) => ({ moves, stops, stuck: blocked, evicted: [], warnings }),
    state: (host) => (isDown(host) ? host.state : "cordoned"),
    moved: "would move",
    stuck: "could not move",
  },
};

/** A plan covers the whole cluster. This picks out what happens to the host's own `instances`. */
function lossOutcome(plan, name, instances, cluster) {
  const bySlot = (rows) => new Map(rows.map((row) => [slotName(row), row]));
  const own = bySlot(instances);
  const placed = bySlot(plan.placements.filter((row) => row.host !== name));
  const waiting = bySlot([...plan.blocked, ...plan.pending]);
  const outcome = { moves: [], stops: [], stuck: [], evicted: [], warnings: [] };
  for (const [slot, instance] of own) {
    if (placed.has(slot)) outcome.moves.push({ ...instance, from: name, to: placed.get(slot).host });
    else if (waiting.has(slot)) outcome.stuck.push(waiting.get(slot));
    else outcome.stops.push(instance);
  }
  if (cluster.hosts.some((host) => isDown(host) && host.name !== name)) {
    outcome.warnings.push("Hosts that are already down are treated as lost too.");
  }
  for (const [slot, action] of bySlot(plan.actions.filter((action) => action.action === "stop"))) {
    if (own.has(slot) || !waiting.has(slot) || placed.has(slot)) continue;
    outcome.evicted.push({ ...action, from: action.host });
    outcome.warnings.push(`${slot} would stop: ${action.reason}`);
  }
  return outcome;
}

export class HostPanel {
  name = null;
  /** While a preview is shown: its `title`, the `cluster` as it would be, and whether it `isStale`. */
  preview = null;

  #cluster;
  #identity;
  #kind = null; // of the preview that is shown or awaited
  #listed = null; // the cluster as it was when the instances were last asked for
  #isListing = false;
  #instances = null;
  #use = null; // its row of `stats`, or the reason why there is none
  #usePoller = null;
  #listRequest = new LatestRequest();
  #previewRequest = new LatestRequest();
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    for (const kind of Object.keys(PREVIEWS)) {
      byId(`preview-${kind}`).addEventListener("click", () => (kind === this.#kind ? this.endPreview() : this.#startPreview(kind)));
    }
  }

  get isPreviewing() {
    return this.#kind !== null;
  }

  open(name) {
    this.name = name;
    this.#listed = this.#instances = null;
    this.#listRequest.cancel();
    this.#isListing = false;
    this.#followUse();
    this.endPreview();
    if (!name) return;
    byId("host-title").focus({ preventScroll: true }); // scrolling would centre it, and move the map
    byId("host").scrollIntoView({ block: "nearest" });
  }

  close() {
    this.open(null);
  }

  endPreview() {
    this.#previewRequest.cancel();
    this.#kind = this.preview = null;
    fill(byId("host-outcome"));
    this.#drawInstances();
    this.#onChange();
  }

  draw(cluster, identity) {
    if (this.preview && cluster !== this.#cluster) this.preview.isStale = placementFingerprint(cluster) !== this.preview.basis;
    this.#cluster = cluster;
    this.#identity = identity;
    const host = cluster.hosts.find((each) => each.name === this.name);
    byId("host").hidden = !this.name;
    if (!this.name) return;
    fill(byId("host-title"), this.name);
    fill(byId("host-state"), badge(host?.state ?? "removed"));
    this.#drawFacts();
    for (const kind of Object.keys(PREVIEWS)) set(byId(`preview-${kind}`), { "aria-pressed": kind === this.#kind });
    byId("preview-drain").hidden = identity.apps.length > 0;
    this.#list();
  }

  previewAgain() {
    this.#startPreview(this.#kind);
  }

  #followUse() {
    const show = (use) => {
      this.#use = use;
      this.#drawFacts();
    };
    const load = (signal) => call("stats/hosts", { query: { host: this.name }, signal });
    this.#use = null;
    this.#usePoller?.stop();
    if (this.name) this.#usePoller = new Poller(USE_INTERVAL, load, ([row]) => show(row), (error) => show({ reason: error.message }));
  }

  #drawFacts() {
    const host = this.#cluster.hosts.find((each) => each.name === this.name);
    fill(byId("host-facts"), host && facts(host, this.#use, this.#identity.apps));
  }

  /** Fetches the instances after any change, since the overview lacks their states. Sends one request at a time. */
  #list() {
    if (!this.name || this.#isListing || this.#listed === this.#cluster) return;
    this.#listed = this.#cluster;
    this.#isListing = true;
    const onAnswer = (instances) => {
      this.#isListing = false;
      this.#instances = instances;
      this.#drawInstances();
      this.#list();
    };
    const onError = (error) => {
      this.#isListing = false;
      if (!this.preview) fill(byId("host-rows"), el("li.toned.bad", error.message));
      if (error.status === 404) return;
      this.#listed = null;
      setTimeout(() => this.#list(), RETRY_INTERVAL);
    };
    this.#listRequest.send("instances", { query: { host: this.name } }, onAnswer, onError);
  }

  #drawInstances() {
    const row = (each) => instanceRow(each, badge(each.health === "unhealthy" ? each.health : each.state), each.reason);
    if (!this.preview) fill(byId("host-rows"), this.#instances ? firstRows(this.#instances, row) : el("li.quiet", "Loading…"));
  }

  #startPreview(kind) {
    this.endPreview();
    this.#kind = kind;
    const [preview, name] = [PREVIEWS[kind], this.name];
    const onError = (error) => fill(byId("host-outcome"), notice("bad", withCodeSpans(error.message)));
    const show = (outcome, before) => {
      const gone = [...outcome.stops, ...(kind === "loss" ? outcome.stuck : [])].map((row) => ({ ...row, from: name }));
      const states = before.hosts.filter((host) => host.name === name).map((host) => [name, preview.state(host)]);
      const cluster = afterMoves(before, [...outcome.moves, ...gone, ...outcome.evicted], new Map(states));
      const basis = placementFingerprint(before);
      this.preview = { title: `after the ${kind} of ${name}`, cluster, basis, isStale: basis !== placementFingerprint(this.#cluster) };
      const { apps } = this.#identity;
      const limit = apps.length > 0 && remark(`This counts only ${apps.join(", ")}. Other apps may be affected too.`);
      const advice = kind === "drain" && remark(withCodeSpans(`To carry it out: \`serviced-sched drain ${name}\``));
      fill(byId("host-outcome"), summarise(preview, outcome), limit, advice);
      fill(byId("host-rows"), outcomeRows(outcome));
      this.#onChange();
    };
    fill(byId("host-outcome"), notice("idle", "Calculating…"));
    this.#onChange();
    // The instances are fetched again, because the answer is matched against them.
    this.#previewRequest.send("instances", { query: { host: name }, after: pollNow() }, (instances) => {
      const before = this.#cluster;
      const active = instances.filter((instance) => !["standby", "stopping"].includes(instance.state));
      this.#previewRequest.send(...preview.request(name), (answer) => show(preview.read(answer, name, active, before), before), onError);
    }, onError);
  }
}

function facts(host, use, apps) {
  const gauge = (title, part, whole, inWords, tone) => {
    const amounts = el("span.quiet", part === null ? "not known" : `${inWords(part)} of ${inWords(whole)}`);
    const bar = part !== null && meter(part, whole, part > whole ? "bad" : tone);
    return el("div.gauge", el("span.line.small", el("span.name", title), amounts), bar);
  };
  const gap = use && (use.reason || describeGaps(use));
  return [
    el("p.quiet", `Pool ${host.pool}`, host.zone && ` · zone ${host.zone}`),
    RESOURCES.toReversed().map(({ name, title, inWords }) => [
      gauge(`${title}, reserved`, host.reserved[name], host.capacity[name], inWords, "info"),
      gauge(`${title}, measured`, use?.[name] ?? null, host.capacity[name], inWords, "good"),
    ]),
    apps.length > 0 && remark(`The measured figures count only ${apps.join(", ")}.`),
    Object.entries(host.pressure).map(([name, why]) => el("p.toned.warn.small", `Short of ${name}, so it gets no new work: ${why}.`)),
    gap && el("p.toned.warn.small", gap),
    isCritical(host) && el("p.toned.warn.small", `Critical: ${pluralise(host.risk.unplaced, "instance")} ${describeRisk(host.risk)}.`),
  ];
}

function describeRisk(risk) {
  return risk.verdict === "blocked" ? `would wait for an operator (${risk.blocked_by.join(", ")})` : "would not fit elsewhere";
}

function summarise(preview, { moves, stops, stuck, warnings }) {
  const sentences = [
    stuck.length && `${pluralise(stuck.length, "instance")} ${preview.stuck}.`,
    moves.length && `${pluralise(moves.length, "instance")} ${preview.moved}.`,
    stops.length && `${pluralise(stops.length, "instance")} would not be replaced.`,
  ].filter(Boolean);
  const more = warnings.length - MAX_WARNINGS;
  return [
    notice(stuck.length ? "bad" : "good", sentences.join(" ") || "Nothing would move."),
    warnings.slice(0, MAX_WARNINGS).map((warning) => notice("warn", withCodeSpans(warning))),
    more > 0 && remark(`and ${pluralise(more, "more warning")}`),
  ];
}

function outcomeRows({ moves, stops, stuck }) {
  return [
    firstRows(stuck, (row) => instanceRow(row, badge("stuck", "bad"), row.reason)),
    firstRows(moves, (move) => instanceRow(move, el("span", `→ ${move.to}`))),
    firstRows(stops, (row) => instanceRow(row, badge("ends"))),
  ];
}
