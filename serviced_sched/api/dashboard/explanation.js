// The dialog that shows why an instance is pending, as `explain` does.

import { LatestRequest } from "./api.js";
import { byId, el, fill } from "./dom.js";
import { pluralise, number } from "./format.js";
import { meter, notice, withCodeSpans } from "./parts.js";

const STAGES = {
  hosts: "Hosts",
  pool: "in its pool",
  allowed: "allowed",
  room: "with room",
  matching: "meeting its rules",
};
const request = new LatestRequest();

/** `slot` is APP.NAME/INDEX. */
export function explain(slot) {
  const [service, index] = slot.split("/");
  const body = byId("explanation-body");
  fill(byId("explanation-title"), `Why ${slot} waits`);
  fill(body, notice("idle", "Calculating…"));
  byId("explanation").showModal();
  request.send(
    `services/${encodeURIComponent(service)}/explanation`,
    { query: { index } },
    (answer) => fill(body, answer.state === "pending" ? reasons(answer) : notice("good", `It is now on ${answer.host}.`)),
    (error) => fill(body, notice("bad", withCodeSpans(error.message))),
  );
}

function reasons({ reason, fix, funnel, nearest, hosts, make_room: moving, preempt }) {
  const stage = ([name, left]) => [el("span", STAGES[name] ?? name), meter(left, funnel.hosts, "info"), el("b", number(left))];
  const refused = (name) => el("li.small", hosts.find((host) => host.name === name).refusals.map((why) => el("span", why)));
  const ending = (offer) => (offer.allowed ? "." : ", but its pool does not allow that.");
  return [
    notice("warn", withCodeSpans(reason)),
    fix && notice("info", el("b", "Nearest fix: "), withCodeSpans(fix)),
    moving?.host && notice("info", `${pluralise(moving.moves.length, "move")} would make room on ${moving.host}${ending(moving)}`),
    preempt && notice("info", `Stopping ${pluralise(preempt.victims.length, "instance")} would make room on ${preempt.host}${ending(preempt)}`),
    el("div.funnel", Object.entries(funnel).map(stage)),
    nearest.length > 0 && [el("h3", "Nearest hosts"), el("ul.rows", nearest.map(refused))],
  ];
}
