// Tables whose rows keep the focus when they are redrawn, and stack their cells in a narrow window.

import { el, fill, reconcile, set } from "./dom.js";

/** `columns` maps each heading to a function that gives a row's content. A heading that starts with "_" is not shown. */
export function drawTable(table, columns, rows, keyOf) {
  const headings = Object.keys(columns);
  const heading = (text) => set(el("th", text.startsWith("_") ? el("span.unseen", text.slice(1)) : text), { scope: "col" });
  const cell = (text) => set(el("td"), { "data-heading": text.startsWith("_") ? null : text });
  fill(table.createTHead(), rows.length > 0 && el("tr", headings.map(heading)));
  const body = table.tBodies[0] ?? table.createTBody();
  reconcile(body, rows, keyOf, () => el("tr", headings.map(cell)), (line, row) => {
    headings.forEach((text, n) => fill(line.cells[n], columns[text](row)));
  });
}
