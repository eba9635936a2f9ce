// One host: what it runs, and what its loss or its drain would do.

import { Enquiry } from "./api.js";
import { afterMoves, isDown } from "./cluster.js";
import { byId, el, fill, set } from "./dom.js";
import { counted, number, size, slotName } from "./format.js";
import { badge, capped, instanceRow, meter, notice, remark, sentence } from "./parts.js";

const MOST_WARNINGS = 3;

const PREVIEWS = {
  loss: {
    request: (name) => ["plan", { body: { without: [name] } }],
    read: lossIn,
    state: "lost",
    moved: "would start again elsewhere",
    stuck: "would have nowhere to go",
  },
  drain: {
    request: (name) => [`hosts/${encodeURIComponent(name)}/drain`, { body: { dry_run: true } }],
    read: ({ moves, stops, blocked, warnings }) => ({ moves, stops, stuck: blocked, warnings }),
    state: "cordoned",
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
  const outcome = { moves: [], stops: [], stuck: [], warnings: [] };
  for (const [slot, instance] of own) {
    if (placed.has(slot)) outcome.moves.push({ ...instance, from: name, to: placed.get(slot).host });
    else if (waiting.has(slot)) outcome.stuck.push(waiting.get(slot));
    else outcome.stops.push(instance);
  }
  if (cluster.hosts.some((host) => isDown(host) && host.name !== name)) {
    outcome.warnings.push("Hosts that are down already are taken as lost too.");
  }
  for (const [slot, action] of bySlot(plan.actions.filter((action) => action.action === "stop"))) {
    if (!own.has(slot) && waiting.has(slot) && !placed.has(slot)) outcome.warnings.push(`${slot} would stop: ${action.reason}`);
  }
  return outcome;
}

export class HostPanel {
  name = null;
  /** While a preview is shown: its `title`, and the `cluster` as it would be. */
  supposed = null;

  #cluster;
  #kind = null; // of the preview that is shown or awaited
  #listed = null; // the host's state when its instances were last asked for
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
    this.#cluster = cluster;
    const host = cluster.hosts.find((each) => each.name === this.name);
    byId("host").hidden = !this.name;
    if (!this.name) return;
    fill(byId("host-title"), this.name);
    fill(byId("host-state"), badge(host?.state ?? "removed"));
    fill(byId("host-facts"), host && facts(host));
    for (const kind of Object.keys(PREVIEWS)) set(byId(`preview-${kind}`), { "aria-pressed": kind === this.#kind });
    byId("preview-drain").hidden = identity.apps.length > 0;
    const state = JSON.stringify([host?.state, host?.services]);
    if (state !== this.#listed) {
      this.#listed = state;
      this.#list();
    }
  }

  #list() {
    const onAnswer = (instances) => {
      this.#instances = instances;
      this.#drawInstances();
    };
    const onRefusal = (refusal) => {
      this.#listed = null;
      if (!this.supposed) fill(byId("host-rows"), el("li.toned.bad", refusal.message));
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
    const show = (outcome) => {
      const gone = [...outcome.stops, ...(kind === "loss" ? outcome.stuck : [])].map((row) => ({ ...row, from: name }));
      const cluster = afterMoves(this.#cluster, [...outcome.moves, ...gone], new Map([[name, preview.state]]));
      this.supposed = { title: `after the ${kind} of ${name}`, cluster };
      const advice = kind === "drain" && remark(sentence(`To carry it out: \`serviced-sched drain ${name}\``));
      fill(byId("host-verdict"), verdict(preview, outcome), advice);
      fill(byId("host-rows"), outcomeRows(outcome));
      this.#onChange();
    };
    fill(byId("host-verdict"), notice("idle", "Working it out…"));
    this.#onChange();
    // The list is read afresh, as the answer is matched against it.
    this.#preview.ask("instances", { query: { host: name } }, (instances) => {
      const active = instances.filter((instance) => !["standby", "stopping"].includes(instance.state));
      this.#preview.ask(...preview.request(name), (answer) => show(preview.read(answer, name, active, this.#cluster)), onRefusal);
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
    host.risk?.verdict === "stuck" && el("p.toned.warn.small", `Critical: ${counted(host.risk.unplaced, "instance")} would not fit elsewhere.`),
  ];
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
