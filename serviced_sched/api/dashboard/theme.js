// The light or dark theme. The page follows the system's until the button is pressed.

import { byId, fill, set } from "./dom.js";

const KEY = "serviced-sched theme";
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

const system = () => (prefersDark.matches ? "dark" : "light");
const other = () => ((localStorage.getItem(KEY) ?? system()) === "dark" ? "light" : "dark");

function apply() {
  set(document.documentElement, { "data-theme": localStorage.getItem(KEY) });
  fill(byId("theme"), other() === "dark" ? "Dark theme" : "Light theme");
}

export function startTheme() {
  byId("theme").addEventListener("click", () => {
    if (other() === system()) localStorage.removeItem(KEY);
    else localStorage.setItem(KEY, other());
    apply();
  });
  prefersDark.addEventListener("change", apply);
  apply();
}
