// Each service's colour. None is red, which is kept for trouble.

const PALETTE = [
  "#4c8bf5", "#22b3a0", "#f0a33a", "#a374ea", "#e873ae", "#7cb94b",
  "#45bfe8", "#b98560", "#d6c43c", "#6669d1", "#2f8f68", "#f39a82",
];
export const NEUTRAL = "var(--muted)";

const given = new Map();

/** It lasts while the page is open, and no two services share one until all are taken. */
export function colourOf(key) {
  if (!given.has(key)) {
    const base = PALETTE[given.size % PALETTE.length];
    const shade = [null, "white", "black"][Math.floor(given.size / PALETTE.length) % 3];
    given.set(key, shade ? `color-mix(in srgb, ${base} 75%, ${shade})` : base);
  }
  return given.get(key);
}
