// The overview in the form that the panels use, and values derived from it. Nothing here draws.

import { colourOf } from "./colours.js";
import { keyOf, sum } from "./format.js";

export const compareNames = new Intl.Collator("en", { numeric: true }).compare;
const byKey = (a, b) => (a.key < b.key ? -1 : 1);

/** A host's `loads` are its services, each with the `count` there, and how many are `failing`. */
export function clusterOf(overview) {
  const rows = overview.services.map((row) => ({ ...row, key: keyOf(row), failing: 0 }));
  const services = new Map(rows.sort((a, b) => compareNames(a.key, b.key)).map((row) => [row.key, row]));
  for (const key of services.keys()) colourOf(key); // in the order of their names, not of drawing
  const risks = new Map(overview.assessment?.failures.map((failure) => [failure.lose, failure]));
  const hosts = overview.hosts.map((row) => {
    const loads = Object.entries(row.services).map(([key, [ready, failing, other]]) => {
      if (services.has(key)) services.get(key).failing += failing;
      return { key, count: ready + failing + other, failing };
    });
    return { ...row, state: row.lost ? "lost" : row.state, loads: loads.sort(byKey), risk: risks.get(row.name) };
  });
  hosts.sort((a, b) => compareNames(a.name, b.name));
  return { ...overview, services, hosts };
}

export const isDown = (host) => host.state === "unreachable" || host.state === "lost";
/** Words like "short of memory", or "" if the host has enough. */
export const shortageOf = ({ pressure }) => Object.keys(pressure).map((resource) => `short of ${resource}`).join(", ");
export const instancesOn = (host) => sum(host.loads, (load) => load.count);
export const isCritical = (host) => ["stuck", "blocked"].includes(host.risk?.verdict);

/** Returns a string that stays the same for as long as a preview is up to date. */
export function placementFingerprint({ hosts }) {
  return JSON.stringify(hosts.map((h) => [h.name, h.state, h.reserved, h.loads.map((l) => [l.key, l.count])]));
}

/** Returns the scarcest resource, or "count" if too little is reserved to fill the hosts visibly. */
export function defaultMeasure({ hosts }) {
  const share = (measure) => sum(hosts, (h) => h.reserved[measure]) / sum(hosts, (h) => h.capacity[measure]) || 0;
  const measure = share("cpu") > share("memory") ? "cpu" : "memory";
  return share(measure) < 0.1 ? "count" : measure;
}

/** Returns the cluster after `moves`, which may lack a `from` or a `to`. Each host gains a `change`. */
export function afterMoves(cluster, moves, states = new Map()) {
  const hosts = new Map(cluster.hosts.map((host) => [host.name, {
    ...host,
    state: states.get(host.name) ?? host.state,
    risk: undefined,
    reserved: { ...host.reserved },
    loads: host.loads.map((load) => ({ ...load })),
    change: { gained: 0, lost: 0 },
  }]));
  for (const move of moves) {
    const key = keyOf(move);
    for (const [host, step] of [[hosts.get(move.from), -1], [hosts.get(move.to), 1]]) {
      if (!host) continue;
      if (!host.loads.some((load) => load.key === key)) host.loads.push({ key, count: 0, failing: 0 });
      host.loads.find((load) => load.key === key).count += step;
      host.change[step > 0 ? "gained" : "lost"] += 1;
      for (const measure of ["cpu", "memory"]) {
        host.reserved[measure] = Math.max(0, host.reserved[measure] + step * (cluster.services.get(key)?.[measure] ?? 0));
      }
    }
  }
  for (const host of hosts.values()) host.loads = host.loads.filter((load) => load.count > 0).sort(byKey);
  return { ...cluster, hosts: [...hosts.values()] };
}

/** Returns the hosts and services that match every word. A host also matches through its services, and a service through its hosts. */
export function filterCluster(cluster, filter) {
  let { hosts } = cluster;
  let services = [...cluster.services.values()];
  for (const word of filter.toLowerCase().split(/\s+/).filter(Boolean)) {
    const has = (text) => text.toLowerCase().includes(word);
    const direct = new Set(hosts.filter(hostMatcher(word, cluster)));
    const hosted = new Set([...direct].flatMap((host) => host.loads.map((load) => load.key)));
    hosts = hosts.filter((host) => direct.has(host) || host.loads.some((load) => has(load.key)));
    services = services.filter((service) => hosted.has(service.key) || has(service.key));
  }
  return { hosts, services };
}

/** `zone=a` matches only zone a if there is one, and otherwise every zone that starts with "a". */
function hostMatcher(word, cluster) {
  const [, field, wanted] = word.match(/^(pool|zone)=(.*)/) ?? [];
  if (!field) return (host) => searchTextOf(host).toLowerCase().includes(word);
  const valueOf = (host) => (host[field] ?? "").toLowerCase();
  const isWhole = cluster.hosts.some((host) => valueOf(host) === wanted);
  return (host) => (isWhole ? valueOf(host) === wanted : valueOf(host).startsWith(wanted));
}

function searchTextOf(host) {
  return [
    host.name,
    host.state,
    isDown(host) && "unreachable",
    shortageOf(host),
    host.pool,
    host.zone,
    isCritical(host) && "critical",
    host.loads.some((load) => load.failing) && "failing",
  ].filter(Boolean).join(" ");
}
