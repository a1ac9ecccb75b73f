// Buttons that put text on the clipboard.

import { byId, h } from "./dom.js";

const CONFIRMATION_MS = 1500;

export function copyButton(label, text) {
  const button = h("button.quiet", { type: "button" }, label);
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(text());
    } catch {
      // Plain HTTP has a clipboard only on localhost.
      return showSelected(text());
    }
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = label), CONFIRMATION_MS);
  };
  return button;
}

function showSelected(text) {
  const dialog = byId("copy-dialog");
  const field = dialog.querySelector("textarea");
  field.value = text;
  dialog.showModal();
  field.select();
}
