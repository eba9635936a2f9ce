// Formats numbers, sizes and times.

const NUMBERS = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const CLOCK = new Intl.DateTimeFormat("en-GB", { timeStyle: "medium" });
const DAY = new Intl.DateTimeFormat("en-GB", { day: "numeric", month: "short", hour: "2-digit", minute: "2-digit" });

export const number = (value) => NUMBERS.format(value);
export const pluralise = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (part, whole) => `${whole ? Math.round((100 * part) / whole) : 0}%`;
export const score = (value) => (value < 100 ? value.toFixed(4) : number(value));
export const sum = (items, amountOf) => items.reduce((total, item) => total + amountOf(item), 0);

export function size(bytes) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log2(bytes) / 10)));
  return number(Math.round((10 * bytes) / 1024 ** power) / 10) + ["", "K", "M", "G", "T"][power];
}

/** Keeps three digits of a small amount, so that a container that does little is not shown as doing nothing. */
export const cores = (value) => (value >= 1 ? number(value) : value > 0 && value < 0.001 ? "<0.001" : String(Number(value.toFixed(3))));

export function time(seconds) {
  const date = new Date(seconds * 1000);
  if (Number.isNaN(date.getTime())) return "";
  return (date.toDateString() === new Date().toDateString() ? CLOCK : DAY).format(date);
}

export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  if (whole < 120) return `${whole} s`;
  return whole < 7200 ? `${Math.round(whole / 60)} min` : `${number(Math.round(whole / 360) / 10)} h`;
}

/** Returns the APP.NAME of a row's service. A run, which is named NAME.run-N, belongs to NAME. */
export const keyOf = ({ app, service }) => `${app}.${service.split(".")[0]}`;

/** Adds the start of the digest, since every build of a service may have the same name. */
export const imageName = ({ image, digest }) => (digest && !image.includes("@") ? `${image}@${digest.split(":").at(-1).slice(0, 12)}` : image);

export function slotName({ app, service, index }) {
  return `${app}.${service}${Number.isInteger(index) ? `/${index}` : ""}`;
}
