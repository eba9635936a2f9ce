// Making and updating elements. Strings only ever become text nodes or attribute values.

// The command line escapes the same: control characters, line separators, and marks that reverse text.
const UNPRINTABLE = /[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g;
const NAMED = { "\n": "\\n", "\r": "\\r", "\t": "\\t" };

export function printable(text) {
  return String(text).replace(UNPRINTABLE, (character) => {
    const code = character.charCodeAt(0).toString(16);
    return NAMED[character] ?? (code.length > 2 ? `\\u${code}` : `\\x${code.padStart(2, "0")}`);
  });
}

export const byId = (id) => document.getElementById(id);

/** `el("p.quiet.small", ...)`. Children may be nested in arrays; those that are false are left out. */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...nodes(children));
  return element;
}

/** Replaces the children only if they differ, so that selected text survives and screen readers say nothing twice. */
export function fill(element, ...children) {
  const fresh = nodes(children);
  const old = element.childNodes;
  if (fresh.length !== old.length || fresh.some((node, n) => !node.isEqualNode(old[n]))) {
    element.replaceChildren(...fresh);
  }
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter(Boolean)
    .map((child) => (child instanceof Node ? child : document.createTextNode(printable(child))));
}

/** Sets attributes, and `--custom` properties. Null removes an attribute. */
export function set(element, values) {
  for (const [name, value] of Object.entries(values)) {
    if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (value === null) element.removeAttribute(name);
    else if (element.getAttribute(name) !== String(value)) element.setAttribute(name, value);
  }
  return element;
}

/** Gives `parent` one child for each item. A child is reused for the same key, and keeps the focus. */
export function reconcile(parent, items, keyOf, create, update) {
  const focused = document.activeElement;
  const wanted = new Map(items.map((item) => [keyOf(item), item]));
  const kept = new Map();
  for (const child of [...parent.children]) {
    if (wanted.has(child.dataset.key)) kept.set(child.dataset.key, child);
    else child.remove();
  }
  let next = parent.firstElementChild;
  for (const [key, item] of wanted) {
    const child = kept.get(key) ?? set(create(item), { "data-key": key });
    update(child, item);
    if (child === next) next = next.nextElementSibling;
    else parent.insertBefore(child, next);
  }
  if (focused !== document.activeElement && focused?.isConnected) focused.focus({ preventScroll: true });
}
