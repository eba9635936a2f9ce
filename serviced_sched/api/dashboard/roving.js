// Makes a group of any size one tab stop. The arrow keys move the focus within it.

export class RovingFocus {
  #container;
  #selector;
  #key = null; // of the item that last had the focus

  constructor(container, selector) {
    this.#container = container;
    this.#selector = selector;
    container.addEventListener("focusin", ({ target }) => {
      if (!target.matches(selector)) return;
      this.#key = target.dataset.key;
      this.#markStop();
    });
    container.addEventListener("keydown", (event) => {
      const next = event.altKey || event.metaKey ? null : this.#itemFor(event.key, event.target);
      if (next) {
        event.preventDefault();
        next.focus();
      }
    });
  }

  /** Runs `draw`. If that removes the focused item, the focus stays in the group. */
  redraw(draw) {
    const hadFocus = this.#container.contains(document.activeElement);
    draw();
    const stop = this.#markStop();
    if (hadFocus && !this.#container.contains(document.activeElement)) stop?.focus({ preventScroll: true });
  }

  focus() {
    this.#markStop()?.focus();
  }

  #items() {
    return [...this.#container.querySelectorAll(this.#selector)];
  }

  #markStop() {
    const items = this.#items();
    const stop = items.find((item) => item.dataset.key === this.#key) ?? items[0];
    for (const item of items) {
      const index = item === stop ? "0" : "-1";
      if (item.getAttribute("tabindex") !== index) item.setAttribute("tabindex", index);
    }
    return stop;
  }

  #itemFor(key, current) {
    const items = this.#items();
    const at = items.indexOf(current);
    switch (at < 0 ? null : key) {
      case "ArrowLeft": return items[at - 1] ?? current;
      case "ArrowRight": return items[at + 1] ?? current;
      case "ArrowUp": return nearest(items, current, -1);
      case "ArrowDown": return nearest(items, current, 1);
      case "Home": return items[0];
      case "End": return items.at(-1);
      default: return null;
    }
  }
}

/** Finds the item above or below on the screen, since the stylesheet decides how many fit in a row. */
function nearest(items, current, direction) {
  const from = current.getBoundingClientRect();
  let [best, least] = [current, Infinity];
  for (const item of items) {
    const to = item.getBoundingClientRect();
    const ahead = direction > 0 ? to.top - from.bottom : from.top - to.bottom;
    const distance = ahead + 2 * Math.abs(to.left - from.left);
    if (ahead > -1 && distance < least) [best, least] = [item, distance];
  }
  return best;
}
