// A rebalance: before and after, and then for real.

import { Enquiry, call } from "./api.js";
import { afterMoves, placements } from "./cluster.js";
import { byId, el, fill, set } from "./dom.js";
import { counted, percent, score } from "./format.js";
import { catchUp } from "./live.js";
import { drawMap, fullest } from "./map.js";
import { capped, instanceRow, notice, remark, sentence } from "./parts.js";

const MOST_WARNINGS = 3;
const MANY_HOSTS = 100;

/** The ready hosts from fullest to emptiest, so that an even cluster is flat, however large. */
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
  #enquiry = new Enquiry();
  #live; // the latest cluster, identity and measure
  #previewed = null; // the options and the placements of the plan on show, if it has moves

  constructor() {
    byId("open-rebalance").addEventListener("click", () => {
      byId("rebalance").showModal();
      this.#preview();
    });
    byId("rebalance-options").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#preview();
    });
    // What is run must be what was shown.
    byId("max-moves").addEventListener("input", () => this.#offer(null));
    byId("run-rebalance").addEventListener("click", () => this.#run());
    byId("rebalance").addEventListener("close", () => this.#enquiry.drop());
  }

  draw(cluster, identity, measure) {
    this.#live = { cluster, identity, measure };
    byId("open-rebalance").hidden = identity.apps.length > 0;
    if (byId("rebalance").open) this.#offer(this.#previewed);
  }

  #offer(previewed) {
    const { cluster, identity } = this.#live;
    const isViewer = identity.role === "viewer";
    const isStale = previewed && previewed.placements !== placements(cluster);
    this.#previewed = previewed;
    byId("run-rebalance").disabled = isViewer || !previewed;
    fill(
      byId("rebalance-note"),
      isViewer ? "Running it needs an operator's token." : isStale && "The cluster has changed since, so the moves may differ.",
    );
  }

  #say(...content) {
    fill(byId("rebalance-verdict"), content);
  }

  #preview() {
    const options = { max_moves: byId("max-moves").valueAsNumber || null };
    let { cluster } = this.#live;
    const after = catchUp().then(() => ({ cluster } = this.#live));
    this.#offer(null);
    this.#say(notice("idle", "Searching for moves…", cluster.hosts.length > MANY_HOSTS && " With so many hosts, this takes a while."));
    byId("rebalance-plan").hidden = true;
    this.#enquiry.ask(
      "rebalance",
      { body: { ...options, dry_run: true }, after },
      (plan) => {
        this.#show(plan, cluster);
        const isAsAsked = options.max_moves === (byId("max-moves").valueAsNumber || null);
        this.#offer(plan.moves.length && isAsAsked ? { options, placements: placements(cluster) } : null);
      },
      (refusal) => this.#say(notice("bad", sentence(refusal.message))),
    );
  }

  #show({ moves, warnings, score_before: was, score_after: will }, before) {
    const more = warnings.length - MOST_WARNINGS;
    this.#say(
      moves.length
        ? notice("info", el("b", counted(moves.length, "move")), ` would take the score from ${score(was)} to ${score(will)}.`)
        : notice("good", `No move is worth making. The score is ${score(was)}.`),
      // The last are about the plan as a whole.
      warnings.slice(-MOST_WARNINGS).map((warning) => notice("warn", sentence(warning))),
      more > 0 && remark(`and ${counted(more, "more warning")}`),
    );
    if (!moves.length) return;
    const after = afterMoves(before, moves);
    const look = { measure: this.#live.measure, room: 1 / 3, scale: Math.max(fullest(before), fullest(after)) };
    for (const [id, title, cluster, value] of [["before", "Before", before, was], ["after", "After", after, will]]) {
      fill(byId(`${id}-title`), title, el("span.quiet", ` · score ${score(value)}`));
      fill(byId(`${id}-profile`), profile(cluster, "memory", "Memory"), profile(cluster, "cpu", "CPU"));
      drawMap(byId(id), cluster, cluster.hosts, look);
    }
    fill(byId("rebalance-moves"), capped(moves, (move) => instanceRow(move, el("span", `${move.from} → ${move.to}`))));
    byId("rebalance-plan").hidden = false;
  }

  async #run() {
    const { options } = this.#previewed;
    this.#offer(null);
    this.#say(notice("idle", "Submitting…"));
    try {
      const { job } = await call("rebalance", { body: options, changes: true });
      catchUp();
      if (job) byId("rebalance").close();
      else this.#say(notice("good", "No move is worth making any more."));
    } catch (refusal) {
      const doubt = [0, 503].includes(refusal.status) && " It may have been stored; look under Jobs before you try again.";
      this.#say(notice("bad", sentence(`${refusal.message}.`), doubt));
      if (!byId("rebalance").open) byId("rebalance").showModal();
    }
  }
}
