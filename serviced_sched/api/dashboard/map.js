// Hosts by pool and zone. A host's instances are drawn as one gradient, so elements grow with hosts, not instances.

import { instancesOn, isCritical, isDown, compareNames, shortageOf } from "./cluster.js";
import { NEUTRAL, colourOf } from "./colours.js";
import { el, fill, printable, reconcile, set } from "./dom.js";
import { pluralise, number, percent, sum } from "./format.js";
import { badge } from "./parts.js";

const SIZES = [["cards", 18], ["bars", 120], ["cells", 1500], ["dots", Infinity]]; // each size, and the most hosts that it is used for
const MAX_CHIPS = 12;
const MARKS = { down: "unreachable", closed: "takes no new work", failing: "failing", risk: "critical" };
const drawn = new WeakMap(); // what each host's element last showed

/**
 * Draws `hosts`, which are some of the `cluster`'s. `measure` is what fills them, `picked` a service
 * to show alone, and `selected` a host's name. `scale` is the count that fills a host, and `room`
 * the map's area as a share of the usual.
 */
export function drawMap(root, cluster, hosts, { measure, picked, selected, scale = mostInstances(cluster), room = 1 }) {
  const [size] = SIZES.find(([, most]) => hosts.length <= most * room);
  // Where most hosts change, outlining them would only hide how full they are.
  const outlines = size === "cards" || size === "bars" || hosts.filter(isChanged).length < hosts.length / 3;
  const apps = new Set([...cluster.services.values()].map((service) => service.app));
  const look = { size, measure, picked, scale, outlines, services: cluster.services, bareNames: apps.size === 1 };
  const role = root.role === "listbox" ? "option" : null;
  const longest = hosts.reduce((most, host) => Math.max(most, host.name.length), 0);
  set(root, { "data-size": size, "--longest-name": longest });

  const drawZone = (element, [zone, own], isOnly) => {
    const title = zone ? `zone ${zone}` : "no zone";
    set(element, { "--hosts": own.length, "aria-label": printable(`pool ${own[0].pool}, ${title}`) });
    fill(element.firstChild, (zone || !isOnly) && [el("bdi", title), ` · ${pluralise(own.length, "host")}`]);
    reconcile(element.lastChild, own, (host) => host.name, () => set(el("div.host"), { role }), (cell, host) => {
      drawHost(cell, host, look);
      if (role) set(cell, { "aria-selected": host.name === selected });
    });
  };
  reconcile(root, groupHosts(hosts, "pool"), ([pool]) => pool, newPool, (element, [pool, own]) => {
    const up = own.filter((host) => !isDown(host)); // room on a host that is down cannot be used
    fill(element.firstChild, `Pool ${pool} `, el("span.quiet", `· ${pluralise(own.length, "host")}`, up.length && ` · ${usage(up)}`));
    const zones = groupHosts(own, "zone");
    reconcile(element.lastChild, zones, ([zone]) => zone, newZone, (e, zone) => drawZone(e, zone, zones.length === 1));
  });
}

/** Explains only the marks that are in use. */
export function drawLegend(root, hosts) {
  const used = new Set(hosts.map(markOf));
  const sample = (mark) => set(el("span.host", el("span.fill")), { "data-mark": mark });
  fill(root, Object.entries(MARKS).map(([mark, words]) => used.has(mark) && el("span.line", sample(mark), words)));
}

export const mostInstances = ({ hosts }) => hosts.reduce((most, host) => Math.max(most, instancesOn(host)), 1);

const newPool = () => el("div.pool", el("h3"), el("div.zones"));
const newZone = () => set(el("div.zone", el("p"), el("div.cells")), { role: "group" });

function groupHosts(hosts, field) {
  return [...Map.groupBy(hosts, (host) => host[field] ?? "")].sort(([a], [b]) => compareNames(a, b));
}

function usage(hosts) {
  const share = (measure) => percent(sum(hosts, (h) => h.reserved[measure]), sum(hosts, (h) => h.capacity[measure]));
  return `reserved: memory ${share("memory")} · CPU ${share("cpu")}`;
}

function markOf(host) {
  if (isDown(host)) return "down";
  if (host.loads.some((load) => load.failing)) return "failing";
  if (host.state !== "ready" || shortageOf(host)) return "closed";
  return isCritical(host) ? "risk" : null;
}

const isChanged = ({ change }) => change?.gained > 0 || change?.lost > 0;

function changeOf(host, look) {
  if (!host.change || !look.outlines) return null;
  if (!isChanged(host)) return "same";
  return host.change.gained >= host.change.lost ? "gains" : "loses";
}

function drawHost(cell, host, look) {
  const stops = gradient(host, look);
  const label = describe(host);
  const change = changeOf(host, look);
  const chipState = look.size === "cards" && [host.loads, look.bareNames];
  const showing = JSON.stringify([look.size, stops, label, change, host.change, chipState]);
  if (drawn.get(cell) === showing) return;
  drawn.set(cell, showing);
  set(cell, { "aria-label": label, "data-mark": markOf(host), "data-change": change });

  const gauge = set(el("span.fill"), { "--stops": stops });
  if (look.size === "cells" || look.size === "dots") return fill(cell, gauge);
  const { gained, lost } = host.change ?? {};
  const heading = el(
    "span.line",
    el("span.name", host.name),
    look.size === "cards" && host.state !== "ready" && badge(host.state),
    look.size === "cards" && shortageOf(host) && badge("short", "warn"),
    lost > 0 && badge(`−${lost}`, "warn"),
    gained > 0 && badge(`+${gained}`, "good"),
  );
  fill(cell, heading, gauge, look.size === "cards" && [el("span.quiet.small", usage([host])), chips(host, look)]);
}

function describe(host) {
  const failing = sum(host.loads, (load) => load.failing);
  return [
    host.name,
    host.state,
    shortageOf(host),
    pluralise(instancesOn(host), "instance"),
    failing && `${number(failing)} failing`,
    usage([host]),
    isCritical(host) && "critical",
  ].filter(Boolean).join(" · ");
}

const colourIn = (look, key) => (look.picked && look.picked !== key ? NEUTRAL : colourOf(key));

function gradient(host, look) {
  const { measure, services, picked } = look;
  const amountOf = (load) => load.count * (measure === "count" ? 1 : services.get(load.key)?.[measure] ?? 0);
  const whole = measure === "count" ? look.scale : Math.max(host.capacity[measure], host.reserved[measure]) || 1;
  const shares = host.loads.map((load) => ({ key: load.key, share: (100 * amountOf(load)) / whole }));
  // The picked service comes first, and is never too thin to see.
  const first = shares.filter(({ key }) => key === picked).map(({ key, share }) => ({ key, share: Math.max(share, 20) }));
  const stops = [];
  let edge = 0;
  for (const { key, share } of [...first, ...shares.filter(({ key }) => key !== picked)]) {
    edge += share;
    stops.push(`${colourIn(look, key)} 0 ${edge.toFixed(1)}%`);
  }
  // The rest of what is reserved belongs to other apps, which a limited token is not shown.
  if (measure !== "count") stops.push(`${NEUTRAL} 0 ${((100 * host.reserved[measure]) / whole).toFixed(1)}%`);
  return [...stops, "transparent 0 100%"].join(", ");
}

function chips(host, look) {
  const chip = ({ key, count, failing }) => {
    const name = look.bareNames ? look.services.get(key)?.service ?? key : key;
    const words = [name, count > 1 && el("b", ` ×${count}`), failing > 0 && el("b.toned.bad", ` ${failing} failing`)];
    return set(el("span.chip", words), { "--colour": colourIn(look, key) });
  };
  const more = host.loads.length - MAX_CHIPS;
  return el("span.chips", host.loads.slice(0, MAX_CHIPS).map(chip), more > 0 && el("span.quiet.small", `and ${more} more`));
}
