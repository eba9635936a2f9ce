// The runs of a service: batch, scheduled and one-off.

import { byId, el, fill, set } from "./dom.js";
import { duration, number, time } from "./format.js";
import { badge, excerpt, remark, toneOf, withCodeSpans } from "./parts.js";
import { drawTable } from "./table.js";

export const MAX_RUNS = 50;

const COLUMNS = {
  Run: (run) => [el("b", number(run.number)), remark([run.trigger, run.by && `by ${run.by}`].filter(Boolean).join(" "))],
  State: (run) => [badge(run.state, run.state === "running" ? "info" : toneOf(run.state)), excerpt(run.reason)],
  Started: (run) => [el("span", time(run.started ?? run.created)), run.started && run.ended && remark(`took ${duration(run.ended - run.started)}`)],
  "Tasks done": (run) => [
    el("span", `${number(run.succeeded)} of ${number(run.tasks)}`),
    remark([run.failed && `${number(run.failed)} failed`, run.retries && `${number(run.retries)} retried`].filter(Boolean).join(" · ")),
  ],
  "Exit code": (run) => (run.exit_code === null ? el("span.quiet", "—") : String(run.exit_code)),
  _Logs: (run) => run.started && set(el("button.plain", "Logs"), { "data-run": run.id, "aria-label": `Logs of run ${run.number}` }),
};

export function drawRuns({ service, runs }) {
  byId("service-runs").hidden = !service.batch && !runs.length;
  drawTable(byId("runs"), COLUMNS, runs, (run) => run.id);
  fill(byId("runs-note"), runs.length === MAX_RUNS ? withCodeSpans(`These are the latest ${MAX_RUNS}; \`runs\` lists them all.`) : !runs.length && "None yet.");
}
