// One host: what it runs, and what its loss or its drain would do.

import { Enquiry } from "./api.js";
import { afterMoves, isCritical, isDown, placements } from "./cluster.js";
import { byId, el, fill, set } from "./dom.js";
import { counted, number, size, slotName } from "./format.js";
import { catchUp } from "./live.js";
import { badge, capped, instanceRow, meter, notice, remark, sentence } from "./parts.js";

const MOST_WARNINGS = 3;
const RETRY_INTERVAL = 2000;

const PREVIEWS = {
  loss: {
    request: (name) => ["plan", { body: { without: [name] } }],
    read: lossIn,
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

/** A plan covers the whole cluster. This finds in it the fate of the host's own `instances`. */
function lossIn(plan, name, instances, cluster) {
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
    outcome.warnings.push("Hosts that are down already are taken as lost too.");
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
  supposed = null;

  #cluster;
  #identity;
  #kind = null; // of the preview that is shown or awaited
  #listed = null; // the cluster as it was when the instances were last asked for
  #isListing = false;
  #instances = null;
  #listing = new Enquiry();
  #preview = new Enquiry();
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
    for (const kind of Object.keys(PREVIEWS)) {
      byId(`preview-${kind}`).addEventListener("click", () => (kind === this.#kind ? this.endPreview() : this.#suppose(kind)));
    }
  }

  get isPreviewing() {
    return this.#kind !== null;
  }

  open(name) {
    this.name = name;
    this.#listed = this.#instances = null;
    this.#listing.drop();
    this.#isListing = false;
    this.endPreview();
    if (!name) return;
    byId("host-title").focus({ preventScroll: true }); // which would centre it, and move the map
    byId("host").scrollIntoView({ block: "nearest" });
  }

  close() {
    this.open(null);
  }

  endPreview() {
    this.#preview.drop();
    this.#kind = this.supposed = null;
    fill(byId("host-verdict"));
    this.#drawInstances();
    this.#onChange();
  }

  draw(cluster, identity) {
    if (this.supposed && cluster !== this.#cluster) this.supposed.isStale = placements(cluster) !== this.supposed.basis;
    this.#cluster = cluster;
    this.#identity = identity;
    const host = cluster.hosts.find((each) => each.name === this.name);
    byId("host").hidden = !this.name;
    if (!this.name) return;
    fill(byId("host-title"), this.name);
    fill(byId("host-state"), badge(host?.state ?? "removed"));
    fill(byId("host-facts"), host && facts(host));
    for (const kind of Object.keys(PREVIEWS)) set(byId(`preview-${kind}`), { "aria-pressed": kind === this.#kind });
    byId("preview-drain").hidden = identity.apps.length > 0;
    this.#list();
  }

  previewAgain() {
    this.#suppose(this.#kind);
  }

  /** After any change, as the overview does not tell an instance's state; but one request at a time. */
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
    const onRefusal = (refusal) => {
      this.#isListing = false;
      if (!this.supposed) fill(byId("host-rows"), el("li.toned.bad", refusal.message));
      if (refusal.status === 404) return;
      this.#listed = null;
      setTimeout(() => this.#list(), RETRY_INTERVAL);
    };
    this.#listing.ask("instances", { query: { host: this.name } }, onAnswer, onRefusal);
  }

  #drawInstances() {
    const row = (each) => instanceRow(each, badge(each.health === "unhealthy" ? each.health : each.state), each.reason);
    if (!this.supposed) fill(byId("host-rows"), this.#instances ? capped(this.#instances, row) : el("li.quiet", "Loading…"));
  }

  #suppose(kind) {
    this.endPreview();
    this.#kind = kind;
    const [preview, name] = [PREVIEWS[kind], this.name];
    const onRefusal = (refusal) => fill(byId("host-verdict"), notice("bad", sentence(refusal.message)));
    const show = (outcome, before) => {
      const gone = [...outcome.stops, ...(kind === "loss" ? outcome.stuck : [])].map((row) => ({ ...row, from: name }));
      const states = before.hosts.filter((host) => host.name === name).map((host) => [name, preview.state(host)]);
      const cluster = afterMoves(before, [...outcome.moves, ...gone, ...outcome.evicted], new Map(states));
      const basis = placements(before);
      this.supposed = { title: `after the ${kind} of ${name}`, cluster, basis, isStale: basis !== placements(this.#cluster) };
      const { apps } = this.#identity;
      const limit = apps.length > 0 && remark(`This counts only ${apps.join(", ")}. Other apps may be affected too.`);
      const advice = kind === "drain" && remark(sentence(`To carry it out: \`serviced-sched drain ${name}\``));
      fill(byId("host-verdict"), verdict(preview, outcome), limit, advice);
      fill(byId("host-rows"), outcomeRows(outcome));
      this.#onChange();
    };
    fill(byId("host-verdict"), notice("idle", "Working it out…"));
    this.#onChange();
    // The list is read afresh, as the answer is matched against it.
    this.#preview.ask("instances", { query: { host: name }, after: catchUp() }, (instances) => {
      const before = this.#cluster;
      const active = instances.filter((instance) => !["standby", "stopping"].includes(instance.state));
      this.#preview.ask(...preview.request(name), (answer) => show(preview.read(answer, name, active, before), before), onRefusal);
    }, onRefusal);
  }
}

function facts(host) {
  const gauge = (title, measure, inWords) => {
    const [part, whole] = [host.reserved[measure], host.capacity[measure]];
    const amounts = el("span.quiet", `${inWords(part)} of ${inWords(whole)} reserved`);
    return el("div.gauge", el("span.line.small", el("span.name", title), amounts), meter(part, whole, part > whole ? "bad" : "info"));
  };
  return [
    el("p.quiet", `Pool ${host.pool}`, host.zone && ` · zone ${host.zone}`),
    gauge("Memory", "memory", size),
    gauge("Cores", "cpu", number),
    isCritical(host) && el("p.toned.warn.small", `Critical: ${counted(host.risk.unplaced, "instance")} ${fate(host.risk)}.`),
  ];
}

function fate(risk) {
  return risk.verdict === "blocked" ? `would wait for an operator (${risk.blocked_by.join(", ")})` : "would not fit elsewhere";
}

function verdict(preview, { moves, stops, stuck, warnings }) {
  const sentences = [
    stuck.length && `${counted(stuck.length, "instance")} ${preview.stuck}.`,
    moves.length && `${counted(moves.length, "instance")} ${preview.moved}.`,
    stops.length && `${counted(stops.length, "instance")} would not be replaced.`,
  ].filter(Boolean);
  const more = warnings.length - MOST_WARNINGS;
  return [
    notice(stuck.length ? "bad" : "good", sentences.join(" ") || "Nothing would move."),
    warnings.slice(0, MOST_WARNINGS).map((warning) => notice("warn", sentence(warning))),
    more > 0 && remark(`and ${counted(more, "more warning")}`),
  ];
}

function outcomeRows({ moves, stops, stuck }) {
  return [
    capped(stuck, (row) => instanceRow(row, badge("stuck", "bad"), row.reason)),
    capped(moves, (move) => instanceRow(move, el("span", `→ ${move.to}`))),
    capped(stops, (row) => instanceRow(row, badge("ends"))),
  ];
}
