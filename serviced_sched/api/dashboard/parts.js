// Small pieces that several panels show.

import { colourOf } from "./colours.js";
import { el, printable, set } from "./dom.js";
import { keyOf, number, slotName } from "./format.js";

const TONES = {
  good: ["ready", "running", "healthy", "done", "completed", "succeeded", "scheduled"],
  info: ["starting", "pulling", "prepared", "updating", "scaling", "queued", "waiting"],
  warn: ["pending", "cordoned", "draining", "degraded", "avoided", "restarting", "rolled back", "cancelling"],
  bad: ["failed", "exited", "failing", "unhealthy", "unreachable", "lost", "unknown", "stalled", "rejected", "blocked"],
};
export const MAX_ROWS = 200;

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state)) ?? "idle";
export const badge = (text, tone = toneOf(text)) => el(`span.badge.${tone}`, text);
export const swatch = (key) => set(el("span.swatch"), { "--colour": colourOf(key) });
export const notice = (tone, ...text) => el(`p.notice.${tone}`, text);
export const remark = (text) => text && el("span.quiet.small", text);

/** Shows only a few lines, so that one row cannot fill its list. Pointing at it shows the rest. */
export const excerpt = (text) => text && set(el("span.quiet.small.excerpt", text), { title: printable(text) });

export function meter(part, whole, tone) {
  const share = whole ? Math.min(100, (100 * part) / whole) : 0;
  return set(el(`span.meter.${tone}`), { "--share": `${share.toFixed(1)}%` });
}

/** Turns the `quoted` commands in an API message into code elements. */
export function withCodeSpans(text) {
  const pieces = text.split("`");
  return pieces.length % 2 ? pieces.map((piece, n) => (n % 2 ? el("code", piece) : piece)) : text;
}

export function instanceRow(instance, aside, reason) {
  const name = el("span.name", slotName(instance));
  return el("li", el("span.line", swatch(keyOf(instance)), name, aside), remark(reason));
}

/** Returns rows for the first items, and a row that counts the rest. */
export function firstRows(items, row) {
  const more = items.length - MAX_ROWS;
  return [items.slice(0, MAX_ROWS).map(row), more > 0 && el("li.quiet", `and ${number(more)} more`)];
}
