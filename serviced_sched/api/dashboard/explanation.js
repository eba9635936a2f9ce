// Why an instance waits, as `explain` tells it.

import { Enquiry } from "./api.js";
import { byId, el, fill } from "./dom.js";
import { counted, number } from "./format.js";
import { meter, notice, sentence } from "./parts.js";

const STAGES = {
  hosts: "Hosts",
  pool: "in its pool",
  allowed: "open to it",
  room: "with room",
  matching: "meeting its rules",
};
const enquiry = new Enquiry();

/** `slot` is APP.NAME/INDEX. */
export function explain(slot) {
  const [service, index] = slot.split("/");
  const body = byId("explanation-body");
  fill(byId("explanation-title"), `Why ${slot} waits`);
  fill(body, notice("idle", "Working it out…"));
  byId("explanation").showModal();
  enquiry.ask(
    `services/${encodeURIComponent(service)}/explanation`,
    { query: { index } },
    (answer) => fill(body, answer.state === "pending" ? reasons(answer) : notice("good", `It is now on ${answer.host}.`)),
    (refusal) => fill(body, notice("bad", sentence(refusal.message))),
  );
}

function reasons({ reason, fix, funnel, nearest, hosts, make_room: moving, preempt }) {
  const stage = ([name, left]) => [el("span", STAGES[name] ?? name), meter(left, funnel.hosts, "info"), el("b", number(left))];
  const refused = (name) => el("li.small", hosts.find((host) => host.name === name).refusals.map((why) => el("span", why)));
  const unless = (offer) => (offer.allowed ? "." : ", but its pool does not allow that.");
  return [
    notice("warn", sentence(reason)),
    fix && notice("info", el("b", "Nearest fix: "), sentence(fix)),
    moving?.host && notice("info", `${counted(moving.moves.length, "move")} would make room on ${moving.host}${unless(moving)}`),
    preempt && notice("info", `Stopping ${counted(preempt.victims.length, "instance")} would make room on ${preempt.host}${unless(preempt)}`),
    el("div.funnel", Object.entries(funnel).map(stage)),
    nearest.length > 0 && [el("h3", "Nearest hosts"), el("ul.rows", nearest.map(refused))],
  ];
}
