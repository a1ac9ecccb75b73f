// The keys that the server has asked for. They last as long as the tab.

import { byId } from "./dom.js";

const QUESTIONS = {
  api: { title: "API key", reason: "This server answers only to those who have a key." },
  admin: { title: "Admin key", reason: "Managing models and seeing usage need the admin key." },
};
const dialog = byId("key-dialog");
const form = dialog.querySelector("form");
let asking = null;

byId("key-cancel").onclick = () => dialog.close();

/** Its "given" event follows each key that the user enters. */
export const keyEvents = new EventTarget();

const itemOf = (kind) => `corral-${kind}-key`;

export const storedKey = (kind) => sessionStorage.getItem(itemOf(kind));

/** Whether the user gave one. Requests that are refused together share one question. */
export function askForKey(kind) {
  asking ??= ask(kind).finally(() => (asking = null));
  return asking;
}

async function ask(kind) {
  const { title, reason } = QUESTIONS[kind];
  byId("key-title").textContent = title;
  byId("key-reason").textContent = storedKey(kind) ? "The server did not accept that key." : reason;
  dialog.returnValue = "";
  dialog.showModal();
  await new Promise((resolve) => (dialog.onclose = resolve));
  const given = dialog.returnValue === "given";
  if (given) sessionStorage.setItem(itemOf(kind), form.elements.key.value.trim());
  else sessionStorage.removeItem(itemOf(kind));
  form.reset();
  if (given) keyEvents.dispatchEvent(new Event("given"));
  return given;
}
