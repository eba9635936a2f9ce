// The dialog that previews a rebalance, and then makes exactly its moves.

import { LatestRequest, STALE, call } from "./api.js";
import { afterMoves, placementFingerprint } from "./cluster.js";
import { byId, el, fill, set } from "./dom.js";
import { pluralise, percent, score } from "./format.js";
import { pollNow } from "./live.js";
import { drawMap, mostInstances } from "./map.js";
import { firstRows, instanceRow, notice, remark, withCodeSpans } from "./parts.js";

const MAX_WARNINGS = 3;
const MANY_HOSTS = 100;

/** Draws the ready hosts from fullest to emptiest, so that an even cluster of any size looks flat. */
function profile({ hosts }, measure, title) {
  const shares = hosts
    .filter((host) => host.state === "ready" && host.capacity[measure])
    .map((host) => host.reserved[measure] / host.capacity[measure])
    .sort((a, b) => b - a);
  const point = (n, share) => `${((100 * n) / shares.length).toFixed(2)}% ${(100 - 100 * share).toFixed(1)}%`;
  const outline = ["0 100%", ...shares.flatMap((share, n) => [point(n, share), point(n + 1, share)]), "100% 100%"];
  const range = `${title} by host: ${percent(shares[0] ?? 0, 1)} to ${percent(shares.at(-1) ?? 0, 1)}`;
  return el("div", remark(range), set(el("div.profile"), { "--outline": outline.join(",") }));
}

export class RebalanceDialog {
  #request = new LatestRequest();
  #live; // the latest cluster, identity and measure
  #previewed = null; // the moves of the displayed plan, if it has any, and the placements before them

  constructor() {
    byId("open-rebalance").addEventListener("click", () => {
      byId("rebalance").showModal();
      this.#preview();
    });
    byId("rebalance-options").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#preview();
    });
    // The displayed plan no longer answers what the form asks.
    byId("max-moves").addEventListener("input", () => this.#updateRunButton(null));
    byId("run-rebalance").addEventListener("click", ({ detail }) => detail > 1 || this.#run());
    byId("rebalance").addEventListener("close", () => this.#request.cancel());
  }

  draw(cluster, identity, measure) {
    this.#live = { cluster, identity, measure };
    byId("open-rebalance").hidden = identity.apps.length > 0;
    if (byId("rebalance").open) this.#updateRunButton(this.#previewed);
  }

  #updateRunButton(previewed) {
    const { cluster, identity } = this.#live;
    const isViewer = identity.role === "viewer";
    const isStale = previewed && previewed.placements !== placementFingerprint(cluster);
    this.#previewed = previewed;
    byId("run-rebalance").hidden = isViewer;
    byId("run-rebalance").disabled = !previewed;
    fill(
      byId("rebalance-note"),
      isViewer ? "Running it needs an operator's token." : isStale && "The cluster has changed since, so another preview may find other moves.",
    );
  }

  #showMessage(...content) {
    fill(byId("rebalance-outcome"), content);
  }

  #preview(preface) {
    const options = { max_moves: byId("max-moves").valueAsNumber || null };
    let { cluster } = this.#live;
    const after = pollNow().then(() => ({ cluster } = this.#live));
    this.#updateRunButton(null);
    this.#showMessage(notice("idle", "Searching for moves…", cluster.hosts.length > MANY_HOSTS && " With so many hosts, this takes a while."));
    byId("rebalance-plan").hidden = true;
    this.#request.send(
      "rebalance",
      { body: { ...options, dry_run: true }, after },
      (plan) => {
        this.#show(plan, cluster, preface);
        const isAsAsked = options.max_moves === (byId("max-moves").valueAsNumber || null);
        this.#updateRunButton(plan.moves.length && isAsAsked ? { moves: plan.moves, placements: placementFingerprint(cluster) } : null);
      },
      (error) => this.#showMessage(notice("bad", withCodeSpans(error.message))),
    );
  }

  #show({ moves, warnings, score_before: scoreBefore, score_after: scoreAfter }, before, preface) {
    const more = warnings.length - MAX_WARNINGS;
    this.#showMessage(
      preface && notice("warn", withCodeSpans(preface)),
      moves.length
        ? notice("info", el("b", pluralise(moves.length, "move")), ` would take the score from ${score(scoreBefore)} to ${score(scoreAfter)}.`)
        : notice("good", `No move is worth making. The score is ${score(scoreBefore)}.`),
      // The last warnings are about the plan as a whole.
      warnings.slice(-MAX_WARNINGS).map((warning) => notice("warn", withCodeSpans(warning))),
      more > 0 && remark(`and ${pluralise(more, "more warning")}`),
    );
    if (!moves.length) return;
    const after = afterMoves(before, moves);
    const look = { measure: this.#live.measure, room: 1 / 3, scale: Math.max(mostInstances(before), mostInstances(after)) };
    for (const [id, title, cluster, value] of [["before", "Before", before, scoreBefore], ["after", "After", after, scoreAfter]]) {
      fill(byId(`${id}-title`), title, el("span.quiet", ` · score ${score(value)}`));
      fill(byId(`${id}-profile`), profile(cluster, "memory", "Reserved memory"), profile(cluster, "cpu", "Reserved CPU"));
      drawMap(byId(id), cluster, cluster.hosts, look);
    }
    fill(byId("rebalance-moves"), firstRows(moves, (move) => instanceRow(move, el("span", `${move.from} → ${move.to}`))));
    byId("rebalance-plan").hidden = false;
  }

  async #run() {
    const { moves } = this.#previewed;
    this.#updateRunButton(null);
    this.#showMessage(notice("idle", "Submitting…"));
    try {
      await call("rebalance", { body: { moves }, changes: true });
      pollNow();
      byId("rebalance").close();
    } catch (error) {
      if (!byId("rebalance").open) byId("rebalance").showModal();
      if (error.status === STALE) return this.#preview(`Nothing was moved: ${error.message}. This is a new preview.`);
      const caution = [0, 503].includes(error.status) && " It may have been stored; look under Jobs before you try again.";
      this.#showMessage(notice("bad", withCodeSpans(`${error.message}.`), caution));
    }
  }
}
