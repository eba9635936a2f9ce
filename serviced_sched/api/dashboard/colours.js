// Each service's colour. No service is red, because red marks a problem.

const PALETTE = [
  "#4c8bf5", "#22b3a0", "#f0a33a", "#a374ea", "#e873ae", "#7cb94b",
  "#45bfe8", "#b98560", "#d6c43c", "#6669d1", "#2f8f68", "#f39a82",
];
export const NEUTRAL = "var(--muted)";

const assigned = new Map();

/** A service keeps its colour while the page is open. Colours repeat only once all are taken. */
export function colourOf(key) {
  if (!assigned.has(key)) {
    const base = PALETTE[assigned.size % PALETTE.length];
    const shade = [null, "white", "black"][Math.floor(assigned.size / PALETTE.length) % 3];
    assigned.set(key, shade ? `color-mix(in srgb, ${base} 75%, ${shade})` : base);
  }
  return assigned.get(key);
}
