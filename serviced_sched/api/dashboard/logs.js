// The output of one of a service's containers. It is only ever shown as text.

import { LatestRequest, call, callForText } from "./api.js";
import { byId, el, fill, printable, reconcile, set } from "./dom.js";
import { pluralise, slotName, time } from "./format.js";
import { MAX_ROWS, withCodeSpans } from "./parts.js";
import { Poller } from "./poller.js";

const INTERVAL = 2000;
const LINES = 500;
const MAX_HOSTS = 200; // An open page must not keep a large cluster busy.
const MAX_CHARACTERS = 500_000;
const COLOUR_CODE = /\x1b\[[0-9;]*m/g;

/** Keeps tabs and line ends, drops colour codes, and escapes every other control character. */
function readable(text) {
  const lines = text.replace(COLOUR_CODE, "").replace(/\r?\n$/, "").split(/\r?\n/);
  return lines.map((line) => line.split("\t").map(printable).join("\t")).join("\n");
}

// A source is a container whose output can be read. `slot` is set if it exists now.
const currentSource = (row) => ({ key: row.id, id: row.id, slot: slotName(row), label: `${row.service}/${row.index} on ${row.host}` });

function keptSource(row) {
  const ending = row.failed && (row.exit_code ? `failed with ${row.exit_code}` : "failed");
  const facts = [row.previous && "previous", row.version && `version ${row.version}`, ending, `until ${time(row.ended_at)}`];
  return { key: `${row.id} ${row.number}`, id: row.id, number: row.number, label: [currentSource(row).label, ...facts].filter(Boolean).join(" · ") };
}

function attemptSource(run, attempt) {
  const label = `run ${run.number}, task ${attempt.index} on ${attempt.host} · ${attempt.state}`;
  return { key: `run ${attempt.id}`, id: attempt.id, label, hasFailed: attempt.state === "failed" };
}

export class LogPanel {
  #groups = {}; // the sources under each heading of the list
  #chosen = null;
  #poller = null;
  #keptPoller = null;
  #instanceIds = null;
  #runRequest = new LatestRequest();
  #shownRun = null;

  constructor() {
    byId("log-source").addEventListener("change", ({ target }) => {
      this.#choose(Object.values(this.#groups).flat().find((source) => source.key === target.value));
    });
  }

  open(key) {
    this.#groups = { Current: [], Run: [], Earlier: [] };
    this.#instanceIds = this.#shownRun = null;
    this.#runRequest.cancel();
    this.#keptPoller?.stop();
    this.#choose(null);
    const showKept = (logs, problems) => {
      const kept = logs.filter((row) => row.number !== null).sort((a, b) => b.ended_at - a.ended_at);
      this.#groups.Earlier = kept.slice(0, MAX_ROWS).map(keptSource);
      fill(byId("log-gaps"), problems.length > 0 && withCodeSpans(`Some earlier containers may be missing: ${problems[0]}.`));
      this.#drawSources();
    };
    showKept([], []);
    // This asks many hosts, so it is repeated only when a container has come or gone.
    const load = (signal) => call("logs", { query: { service: key, max_hosts: MAX_HOSTS }, signal });
    const onAnswer = ({ logs, unreachable, not_asked: notAsked }) => {
      const skipped = `${pluralise(notAsked, "host")} not asked; \`logs ${key} --previous\` asks them all`;
      showKept(logs, notAsked ? [skipped] : Object.values(unreachable));
    };
    if (key) this.#keptPoller = new Poller(null, load, onAnswer, (error) => showKept([], [error.message]));
  }

  show({ instances, runs }) {
    const started = instances.filter((row) => row.container);
    const ids = started.map((row) => `${row.id} ${row.container}`).join();
    if (this.#instanceIds !== null && ids !== this.#instanceIds) this.#keptPoller.wake();
    this.#instanceIds = ids;
    this.#groups.Current = started.map(currentSource);
    this.#drawSources();
    const latest = runs.find((run) => run.started && run.ended);
    if (latest && !started.length && !this.#shownRun && !this.#chosen) this.showRun(latest.id);
  }

  /** Lists a run's attempts, and shows the last one that failed, or else the last. */
  showRun(id, { focus = false } = {}) {
    this.#shownRun = id;
    const onAnswer = (run) => {
      const sources = run.attempts.filter((attempt) => attempt.id).map((attempt) => attemptSource(run, attempt));
      this.#groups.Run = sources;
      if (!sources.length) return this.#say(`No task of run ${run.number} has a log.`);
      this.#choose(sources.findLast((source) => source.hasFailed && run.state === "failed") ?? sources.at(-1));
      this.#drawSources();
      if (focus) byId("log-source").focus();
    };
    this.#runRequest.send(`runs/${encodeURIComponent(id)}`, {}, onAnswer, (error) => this.#sayError(error));
  }

  #drawSources() {
    const [select, chosen, all] = [byId("log-source"), this.#chosen, Object.values(this.#groups).flat()];
    // When a container is replaced, the panel moves on to the same instance's new one. Until there
    // is one, the last stays, as it may just have failed.
    const next = all.find((source) => source.key === chosen?.key)
      ?? all.find((source) => source.slot && source.slot === chosen?.slot)
      ?? chosen
      ?? this.#groups.Current[0];
    if (next?.key !== chosen?.key) this.#choose(next);
    const Gone = next && !all.some((source) => source.key === next.key) ? [next] : [];
    const groups = Object.entries({ ...this.#groups, Gone }).filter(([, sources]) => sources.length);
    reconcile(select, groups, ([label]) => label, ([label]) => set(el("optgroup"), { label }), (group, [, sources]) => {
      reconcile(group, sources, (source) => source.key, () => el("option"), (option, source) => {
        fill(set(option, { value: source.key }), source.label);
      });
    });
    if (select.value !== next?.key) select.value = next?.key ?? "";
    select.parentElement.hidden = !all.length && !next;
  }

  #choose(source) {
    this.#chosen = source;
    this.#poller?.stop();
    byId("log").textContent = "";
    byId("log").hidden = !source;
    this.#say(source ? "Loading…" : "No container is running.");
    if (!source) return;
    const path = `instances/${encodeURIComponent(source.id)}/logs`;
    const query = { tail: LINES, ...(source.number ? { number: source.number } : { kept: true }) };
    this.#poller = new Poller(
      source.number ? null : INTERVAL,
      (signal) => callForText(path, { query, signal }, MAX_CHARACTERS),
      (text) => this.#draw(readable(text)),
      (error) => this.#sayError(error),
    );
  }

  /** Leaves the text alone while someone reads further up, or has selected some of it. */
  #draw(text) {
    const [log, selection] = [byId("log"), getSelection()];
    const isScrolledUp = log.scrollHeight - log.scrollTop - log.clientHeight > 4;
    if (isScrolledUp) return this.#say("Paused. Scroll to the end to follow it again.");
    if (!selection.isCollapsed && selection.containsNode(log, true)) return this.#say("Paused while text is selected.");
    if (log.textContent !== text) log.textContent = text;
    log.scrollTop = log.scrollHeight;
    this.#say(text ? `Up to ${LINES} of the latest lines.` : "It has printed nothing.");
  }

  #sayError(error) {
    this.#say(el("span.toned.bad", withCodeSpans(error.message)));
  }

  #say(content) {
    fill(byId("log-note"), content);
  }
}
