// The cluster's page: what the user has chosen to look at, and the panels that show it.

import { filterCluster, defaultMeasure } from "./cluster.js";
import { byId, fill, set } from "./dom.js";
import { explain } from "./explanation.js";
import { HostPanel } from "./host.js";
import { drawEventList, drawJobs, drawPending, drawServices, shownOf } from "./lists.js";
import { drawLegend, drawMap } from "./map.js";
import { RebalanceDialog } from "./rebalance.js";
import { RovingFocus } from "./roving.js";
import { drawTiles } from "./summary.js";

const HINT = "Choose a host to preview its loss or its drain.";

export class Board {
  #cluster;
  #identity;
  #picked = null; // the service that the map shows alone
  #pointedAt = null; // the element of the host that is read out under the map
  #host = new HostPanel(() => this.#draw());
  #rebalance = new RebalanceDialog();
  #map = new RovingFocus(byId("map"), ".host");
  #services = new RovingFocus(byId("services"), "button, a");
  #pending = new RovingFocus(byId("pending"), "button");

  constructor() {
    onItem("map", ".host", "click", (name) => this.#host.open(name));
    onItem("services", "button", "click", (key) => this.#pick(key === this.#picked ? null : key));
    onItem("pending", "button", "click", explain);
    for (const type of ["pointerover", "focusin"]) onItem("map", ".host", type, (_, cell) => this.#readOut(cell));
    for (const type of ["pointerleave", "focusout"]) byId("map").addEventListener(type, () => this.#readOut(null));
    for (const id of ["filter", "measure"]) byId(id).addEventListener("input", () => this.#draw());
    byId("close-host").addEventListener("click", () => this.#closeHost());
    byId("preview-again").addEventListener("click", () => {
      this.#host.previewAgain();
      this.#map.focus();
    });
    byId("end-preview").addEventListener("click", () => {
      this.#host.endPreview();
      this.#map.focus();
    });
    for (const button of document.querySelectorAll("[data-close]")) {
      button.addEventListener("click", () => button.closest("dialog").close());
    }
    document.addEventListener("keydown", (event) => this.#onKey(event));
  }

  show(cluster, identity) {
    // The default is chosen only until services appear, so that the map does not change while in use.
    if (!this.#cluster?.services.size) byId("measure").value = defaultMeasure(cluster);
    this.#cluster = cluster;
    this.#identity = identity;
    if (!cluster.services.has(this.#picked)) this.#picked = null;
    drawTiles(cluster, identity);
    this.#pending.redraw(() => drawPending(cluster));
    drawJobs(cluster);
    drawEventList(byId("events"), cluster.events);
    this.#draw();
  }

  /** Puts the focus back where it was before a service's page was opened. */
  focusServices() {
    this.#services.focus();
  }

  #draw() {
    this.#host.draw(this.#cluster, this.#identity);
    const [cluster, { preview, name: selected }] = [this.#cluster, this.#host];
    const [filter, measure, picked] = [byId("filter").value, byId("measure").value, this.#picked];
    const live = filterCluster(cluster, filter);
    const mapped = preview?.cluster ?? cluster;
    const { hosts } = preview ? filterCluster(mapped, filter) : live;

    this.#map.redraw(() => drawMap(byId("map"), mapped, hosts, { measure, picked, selected }));
    drawLegend(byId("legend"), hosts);
    fill(byId("hosts-count"), shownOf(hosts.length, mapped.hosts.length));
    fill(byId("map-empty"), !hosts.length && (mapped.hosts.length ? "No host matches the filter." : "No host has joined yet."));
    this.#readOut(this.#pointedAt);
    drawPreviewNotice(preview);
    this.#services.redraw(() => drawServices(cluster, live.services, picked));
    this.#rebalance.draw(cluster, this.#identity, measure);
  }

  #readOut(cell) {
    this.#pointedAt = cell;
    fill(byId("readout"), cell?.isConnected ? cell.ariaLabel : this.#cluster.hosts.length && HINT);
  }

  #pick(key) {
    this.#picked = key;
    this.#draw();
  }

  #closeHost() {
    this.#host.close();
    this.#map.focus();
  }

  #onKey(event) {
    const { key, target } = event;
    if (!this.#cluster) return;
    if (event.ctrlKey || event.metaKey || event.altKey || byId("board").hidden || document.querySelector("dialog[open]")) return;
    if (key === "Escape") this.#undoSelection(target);
    else if (key === "/" && !target.matches("input")) byId("filter").select();
    else if (["Enter", " "].includes(key) && target.matches(".host")) target.click();
    else if (["Enter", "ArrowDown"].includes(key) && target.id === "filter") this.#map.focus();
    else return;
    event.preventDefault();
  }

  /** Undoes one thing: a preview, the open host, the picked service, and last the filter. */
  #undoSelection(target) {
    const isFiltering = target.id === "filter" && target.value;
    if (!isFiltering && this.#host.isPreviewing) return this.#host.endPreview();
    if (!isFiltering && this.#host.name) return this.#closeHost();
    if (!isFiltering && this.#picked) return this.#pick(null);
    byId("filter").value = "";
    this.#draw();
  }
}

/** A preview does not refresh, so its notice must say when the cluster has changed. */
function drawPreviewNotice(preview) {
  const note = preview?.isStale ? "The real cluster has changed since." : "Nothing has been changed.";
  set(byId("preview-notice"), { class: `notice ${preview?.isStale ? "warn" : "info"}`, hidden: preview ? null : "" });
  fill(byId("preview-text"), preview && `Preview: the cluster ${preview.title}. ${note}`);
  byId("preview-again").hidden = !preview?.isStale;
}

function onItem(id, selector, type, handle) {
  byId(id).addEventListener(type, ({ target }) => {
    const item = target.closest(selector);
    if (item) handle(item.dataset.key, item);
  });
}
