// Measured use beside what is reserved. A figure that is missing is never drawn as zero.

import { el, set } from "./dom.js";
import { cores, number, size, sum } from "./format.js";
import { meter } from "./parts.js";

export const USE_INTERVAL = 3000;
export const RESOURCES = [
  { name: "cpu", title: "CPU", inWords: cores },
  { name: "memory", title: "Memory", inWords: size },
];
const NEAR_LIMIT = 0.9;

/** Sums rows of `stats` as the API does by service, so that a page's total agrees with its rows. */
export function totalOf(rows) {
  const total = { instances: rows.length, reserved: {}, limits: {} };
  total.measured = rows.filter((row) => row.cpu !== null && row.memory !== null).length;
  for (const { name } of RESOURCES) {
    const known = rows.filter((row) => row[name] !== null);
    total[name] = known.length ? sum(known, (row) => row[name]) : null;
    total.reserved[name] = sum(rows, (row) => row.reserved[name]);
    total.limits[name] = rows.every((row) => row.limits[name]) ? sum(rows, (row) => row.limits[name]) : null;
  }
  return total;
}

export function describeGaps({ instances, measured }) {
  return measured < instances && `${number(instances - measured)} of ${number(instances)} not measured`;
}

/** Returns a bar of the use against the reservation, or against the limit if nothing is reserved. */
export function useMeter(row, name) {
  const [used, reserved, limit] = [row[name], row.reserved[name], row.limits[name]];
  if (used === null || !(reserved || limit)) return null;
  const tone = limit && used >= NEAR_LIMIT * limit ? "bad" : reserved && used > reserved ? "warn" : "good";
  return meter(used, reserved || limit, tone);
}

/** Returns words such as "2G reserved · limit 4G". */
export function describeAllowance(row, { name, inWords }) {
  const [reserved, limit] = [row.reserved[name], row.limits[name]];
  return [reserved ? `${inWords(reserved)} reserved` : "none reserved", limit && `limit\u00a0${inWords(limit)}`].filter(Boolean).join(" · ");
}

export const missing = (reason) => set(el("span.quiet", "—"), { role: "img", "aria-label": "not measured", title: reason || null });
