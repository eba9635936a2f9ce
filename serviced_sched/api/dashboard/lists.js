// The lists: services, pending instances, jobs and events.

import { serviceLink } from "./address.js";
import { byId, el, fill, reconcile, set } from "./dom.js";
import { keyOf, number, slotName, sum, time } from "./format.js";
import { badge, excerpt, meter, remark, swatch, toneOf } from "./parts.js";

const MAX_SHOWN = 200;
const URGENCY = ["bad", "warn", "info", "good", "idle"];
const OPEN = ["queued", "waiting", "running"];

const newButton = () => el("button");
const newItem = () => el("li");

function newServiceRow({ key }) {
  const link = set(serviceLink(key, "Open"), { "data-key": `open ${key}`, "aria-label": `Open ${key}` });
  return el("div.service", set(newButton(), { "data-key": key }), link);
}

export function shownOf(shown, all) {
  return shown < all ? `${number(shown)} of ${number(all)}` : number(all);
}

export const pendingServices = ({ pending }) => new Set(pending.map(keyOf));

export function healthOf(service, waiting) {
  if (service.state !== "running") return service.state;
  if (service.batch) return healthOfBatch(service, waiting);
  if (service.stalled) return "stalled";
  if (service.failing) return "failing";
  if (service.rollout) return "updating";
  if (waiting.has(service.key)) return "pending";
  if (service.ready < service.wanted) return "degraded";
  if (service.rolled_back) return "rolled back";
  if (service.held) return "held";
  if (service.completed && service.completed >= service.wanted) return "completed";
  return service.healthy && service.healthy + service.completed >= service.wanted ? "healthy" : "running";
}

/** A scheduled service shows a failure until its next run. */
function healthOfBatch({ key, held, batch: { schedule, last_run: run } }, waiting) {
  if (waiting.has(key)) return "pending";
  if (run && ["pending", "running", "failed"].includes(run.state)) return run.state;
  if (held) return "held";
  return schedule ? "scheduled" : run?.state ?? "pending";
}

/** Services with problems come first, so that a shortened list still shows them. */
export function drawServices(cluster, services, picked) {
  const waiting = pendingServices(cluster);
  const rows = services
    .map((service) => ({ ...service, health: healthOf(service, waiting) }))
    .sort((a, b) => URGENCY.indexOf(toneOf(a.health)) - URGENCY.indexOf(toneOf(b.health)))
    .slice(0, MAX_SHOWN);
  const empty = cluster.services.size ? "No service matches the filter." : "None yet. Try: serviced-sched apply FILE";
  fill(byId("services-count"), shownOf(rows.length, cluster.services.size));
  reconcile(set(byId("services"), { "data-empty": empty }), rows, (row) => row.key, newServiceRow, ({ firstChild: button }, row) => {
    const { rollout } = row;
    fill(
      set(button, { "aria-pressed": row.key === picked }),
      el(
        "span.line",
        swatch(row.key),
        el("span.name", el("span.quiet", `${row.app}.`), el("b", row.service)),
        !row.batch?.schedule && el("span.quiet", `${number(row.ready)}/${number(row.wanted)}`),
        badge(row.health),
      ),
      rollout && [
        meter(rollout.done, rollout.total, row.stalled ? "bad" : "info"),
        remark(rollout.total ? `${number(rollout.done)} of ${number(rollout.total)} updated` : "the update has not started yet"),
      ],
      row.health !== "pending" && excerpt(row.stalled || row.reason || row.rolled_back || (row.health === "failed" && row.batch.last_run.reason)),
    );
  });
}

export function drawPending({ pending }) {
  const rows = pending.slice(0, MAX_SHOWN);
  const [shown, total] = [rows, pending].map((some) => sum(some, (row) => row.count));
  fill(byId("pending-count"), total && shownOf(shown, total));
  reconcile(byId("pending"), rows, slotName, newButton, (button, row) => {
    const name = el("span.name", el("b", slotName(row)), row.count > 1 && ` and ${number(row.count - 1)} more`);
    const line = el("span.line", swatch(keyOf(row)), name, el("span.toned.info.small", "Explain"));
    fill(button, line, excerpt(row.reason));
  });
}

export function drawJobs({ jobs }) {
  reconcile(byId("jobs"), jobs, (job) => job.id, newItem, (item, job) => {
    const state = job.cancelling ? "cancelling" : job.stalled ? "stalled" : job.state;
    const tone = state === "running" ? "info" : toneOf(state);
    const subject = job.service ? slotName(job) : job.host ?? job.pool ?? "";
    const origin = `job ${job.id}, ${job.by ? `by ${job.by}, ` : ""}${time(job.submitted)}`;
    fill(
      item,
      el(
        "span.line",
        el("span.name", el("b", job.kind), ` ${subject}`),
        job.total > 0 && el("span.quiet", `${number(job.done)}/${number(job.total)}`),
        badge(state, tone),
      ),
      OPEN.includes(job.state) && meter(job.done, job.total, tone),
      remark([origin, job.waits_for || job.message || job.reason].filter(Boolean).join(" · ")),
    );
  });
}

export function drawEventList(list, events) {
  reconcile(list, events, JSON.stringify, newItem, (item, event) => {
    const subject = [event.service && slotName(event), event.host].filter(Boolean).join(" on ");
    const detail = el("span.quiet", ` · ${event.message}`, event.by && ` (by ${event.by})`);
    fill(item, el("span.quiet", time(event.time)), el("span", el("b", event.kind), ` ${subject}`, detail));
  });
}
