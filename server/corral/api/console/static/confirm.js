// A question that must be answered before something is lost.

import { h } from "./dom.js";

/** Whether the user chose `verb`. Cancel has the focus, so that a stray Enter loses nothing. */
export async function confirmed({ title, text, verb }) {
  const buttons = h(
    "div.row",
    h("button.quiet", { autofocus: true }, "Cancel"),
    h("button.primary", { value: "confirmed" }, verb),
  );
  const form = h("form", { method: "dialog" }, h("h2", title), h("p", text), buttons);
  const dialog = document.body.appendChild(h("dialog", { ariaLabel: title }, form));
  dialog.showModal();
  await new Promise((resolve) => (dialog.onclose = resolve));
  dialog.remove();
  return dialog.returnValue === "confirmed";
}
