// The output of one of a service's containers. It is only ever shown as text.

import { callForText } from "./api.js";
import { byId, el, fill, printable, reconcile, set } from "./dom.js";
import { withCodeSpans } from "./parts.js";
import { Poller } from "./poller.js";

const INTERVAL = 2000;
const LINES = 500;
const MAX_CHARACTERS = 500_000;
const COLOUR_CODE = /\x1b\[[0-9;]*m/g;

/** Keeps tabs and line ends, drops colour codes, and escapes every other control character. */
function readable(text) {
  const lines = text.replace(COLOUR_CODE, "").replace(/\r?\n$/, "").split(/\r?\n/);
  return lines.map((line) => line.split("\t").map(printable).join("\t")).join("\n");
}

export class LogPanel {
  #sources = [];
  #chosen = null;
  #poller = null;

  constructor() {
    byId("log-source").addEventListener("change", ({ target }) => {
      this.#choose(this.#sources.find((source) => source.key === target.value));
    });
  }

  open() {
    this.#sources = [];
    this.#choose(null);
  }

  show(instances) {
    this.#sources = instances.filter((row) => row.container).map((row) => ({
      key: row.id,
      id: row.id,
      index: row.index,
      label: `${row.service}/${row.index} on ${row.host}`,
    }));
    const select = byId("log-source");
    reconcile(select, this.#sources, (source) => source.key, () => el("option"), (option, source) => {
      fill(set(option, { value: source.key }), source.label);
    });
    // When a container is replaced, the panel moves on to the same instance's new one.
    const next = this.#sources.find((source) => source.key === this.#chosen?.key)
      ?? this.#sources.find((source) => source.index === this.#chosen?.index)
      ?? this.#sources[0];
    if (next?.key !== this.#chosen?.key) this.#choose(next);
    select.value = next?.key ?? "";
    select.parentElement.hidden = !next;
  }

  #choose(source) {
    this.#chosen = source;
    this.#poller?.stop();
    byId("log").textContent = "";
    byId("log").hidden = !source;
    this.#say(source ? "Loading…" : "No container has started.");
    if (!source) return;
    const path = `instances/${encodeURIComponent(source.id)}/logs`;
    this.#poller = new Poller(
      INTERVAL,
      (signal) => callForText(path, { query: { tail: LINES }, signal }, MAX_CHARACTERS),
      (text) => this.#draw(readable(text)),
      (error) => this.#say(el("span.toned.bad", withCodeSpans(error.message))),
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
    this.#say(text ? `Following the last ${LINES} lines.` : "It has printed nothing yet.");
  }

  #say(content) {
    fill(byId("log-note"), content);
  }
}
