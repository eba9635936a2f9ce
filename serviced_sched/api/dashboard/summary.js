// The top of the page: the notices, and the four figures.

import { instancesOn, isDown } from "./cluster.js";
import { byId, el, fill, set } from "./dom.js";
import { pluralise, number, score, sum, time } from "./format.js";
import { notice, withCodeSpans, toneOf } from "./parts.js";

const NOTABLE_LAG = 5; // seconds

export function drawConnected(cluster, lag) {
  if (lag < NOTABLE_LAG) drawConnection("good", "Live");
  else drawConnection("warn", `${Math.round(lag)} s behind`);
  fill(byId("notices"), clusterNotices(cluster));
}

/** `currentAt` is when the displayed cluster was current, if there is one. */
export function drawDisconnected(error, currentAt) {
  drawConnection("bad", "Not live");
  fill(byId("notices"), errorNotice(error, currentAt));
}

function drawConnection(tone, words) {
  fill(set(byId("connection"), { class: `badge ${tone}` }), words);
  document.querySelector("main").classList.toggle("stale", tone === "bad");
}

function errorNotice({ status, message }, currentAt) {
  const headline = { 0: "The agent does not answer.", 503: "The agent cannot read the store." }[status];
  return notice(
    "bad",
    el("b", headline ?? "The agent reports an error."),
    status > 0 && [" (", withCodeSpans(message), ")"],
    currentAt && ` This is the cluster as it was at ${time(currentAt)}.`,
    " Trying again.",
  );
}

function clusterNotices({ leader, brake, corrupt }) {
  return [
    !leader && notice("bad", el("b", "There is no leader."), " Instances keep running, but nothing is placed or moved."),
    brake.map(({ reason }) => notice("warn", el("b", "The brake is on: "), withCodeSpans(`${reason}. See \`serviced-sched brake\`.`))),
    corrupt > 0 && notice("warn", el("b", `${pluralise(corrupt, "record")} cannot be read.`), withCodeSpans(" See `serviced-sched status`.")),
  ];
}

export function drawTiles(cluster, identity) {
  fill(byId("leader"), cluster.leader && `led by ${cluster.leader}`);
  drawHosts(cluster.hosts);
  drawInstances(cluster);
  if (cluster.assessment) {
    drawAssessment(cluster.assessment, cluster.hosts);
  } else {
    const why = identity.apps.length ? "needs a token with no app limit" : "being calculated";
    for (const name of ["redundancy", "score"]) drawTile(name, el("span.quiet", "—"), el("span.quiet", why));
  }
}

export function drawTile(name, figure, ...details) {
  fill(byId(`tile-${name}`), el("p.figure", figure), el("p.detail", details));
}

export const outOf = (part, whole) => [number(part), el("span.quiet", ` of ${number(whole)}`)];
const stateCount = (count, state) => count > 0 && el(`span.toned.${toneOf(state)}`, `${number(count)} ${state}`);

function drawHosts(hosts) {
  const byState = Map.groupBy(hosts, (host) => host.state);
  const others = [...byState].filter(([state]) => state !== "ready").map(([state, own]) => stateCount(own.length, state));
  const pools = el("span.quiet", `in ${pluralise(new Set(hosts.map((host) => host.pool)).size, "pool")}`);
  drawTile("hosts", outOf(byState.get("ready")?.length ?? 0, hosts.length), others.length ? others : pools);
}

function drawInstances(cluster) {
  const services = [...cluster.services.values()];
  const running = services.filter((service) => service.state === "running" && !service.batch);
  const counts = [
    stateCount(sum(services, (service) => service.failing), "failing"),
    stateCount(sum(running, (service) => service.completed), "completed"),
    stateCount(sum(cluster.pending, (row) => row.count), "pending"),
  ].filter(Boolean);
  const figure = outOf(
    sum(running, (s) => Math.max(0, Math.min(s.ready, s.wanted) - s.completed)),
    sum(running, (s) => Math.max(0, s.wanted - s.completed)),
  );
  drawTile("instances", figure, counts.length ? counts : el("span.quiet", `of ${pluralise(services.length, "service")}`));
}

function drawAssessment(assessment, hosts) {
  const { failures, current } = assessment;
  const age = !current && el("span.quiet", `as of ${time(assessment.time)}`);
  const isProved = (failure) => failure.verdict !== "unknown";
  const stuck = failures.filter(isProved);
  const domains = Object.entries(assessment.labels).flatMap(([label, own]) => own.filter(isProved).map((failure) => `${label} ${failure.lose}`));
  if (stuck.length) {
    const which = stuck.length === 1 ? stuck[0].lose : `any of ${number(stuck.length)} critical hosts`;
    drawTile("redundancy", el("span.toned.bad", "Not redundant"), el("span.quiet", `cannot lose ${which}`), age);
  } else if (domains.length) {
    drawTile("redundancy", el("span.toned.bad", "Not redundant"), el("span.quiet", `cannot lose ${domains[0]}`), age);
  } else if (failures.length) {
    const advice = withCodeSpans(`undecided for ${pluralise(failures.length, "host")}; run \`check\``);
    drawTile("redundancy", el("span.toned.warn", "Unknown"), el("span.quiet", advice), age);
  } else if (!hosts.some(instancesOn)) {
    drawTile("redundancy", el("span.quiet", "—"), el("span.quiet", "nothing is placed yet"));
  } else if (assessment.unreserved) {
    const words = `no memory is reserved for ${pluralise(assessment.unreserved, "instance")}`;
    drawTile("redundancy", el("span.toned.warn", "Not proved"), el("span.quiet", words), age);
  } else {
    const words = hosts.some(isDown) ? "survives losing one more host" : "survives losing any one host";
    drawTile("redundancy", el("span.toned.good", "Redundant"), el("span.quiet", words), age);
  }
  drawTile("score", score(assessment.score), el("span.quiet", "by reservations and estimates; lower is better"), age);
}
