// Building the page from nodes. A string is always text, never markup.

const DOUBLE_CLICK_MS = 300;

export const byId = (id) => document.getElementById(id);

/** `h("p.hint", { title }, "text", node)`. Children that are falsy are left out. */
export function h(selector, ...contents) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  if (contents[0]?.constructor === Object) {
    const { style, ...properties } = contents.shift();
    Object.assign(node, properties);
    for (const [name, value] of Object.entries(style ?? {})) node.style.setProperty(name, value);
  }
  for (const child of contents.flat()) if (child) node.append(child);
  return node;
}

export function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

/** Replaces only the children that differ, so that focus and selection survive elsewhere. */
export function patch(parent, ...children) {
  const nodes = children.flat().filter(Boolean);
  nodes.forEach((node, at) => {
    const old = parent.children[at];
    if (!old) parent.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (parent.children.length > nodes.length) parent.lastChild.remove();
}

export const failure = (message) => h("p.failure", { role: "alert" }, message);

/** A number with its unit, such as "42 tokens/s". */
export const figure = (value, unit) => h("span.figure", h("b", value), ` ${unit}`);

/** For a button whose meaning changes when it is pressed, a double click counts as one click. */
export function ignoreSecondClicks(button) {
  let last = -Infinity;
  const onclick = (event) => {
    // Not every browser counts taps in `detail`, so the time between them is measured as well.
    const isSecond = event.detail > 1 || event.timeStamp - last < DOUBLE_CLICK_MS;
    last = event.timeStamp;
    if (!isSecond) return;
    event.preventDefault();
    event.stopImmediatePropagation();
  };
  button.addEventListener("click", onclick, { capture: true });
}

/** Enter submits the field's form where `wanted(event)`, but not while an IME is composing. */
export function submitOnEnter(field, wanted) {
  field.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.isComposing || !wanted(event)) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
}
