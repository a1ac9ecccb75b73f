// The menus of models for chat, dictation and reading aloud.

import { byId, patch } from "../dom.js";
import { isOnItsWay } from "../models.js";
import { remember, remembered } from "./kept/preferences.js";

const menus = {
  chat: byId("chat-model"),
  transcribe: byId("transcribe-model"),
  speak: byId("speak-model"),
};
const view = menus.chat.closest("[data-view]");
/** What the user chose holds even while that model is missing from the list. */
const preferred = {};
let models = null;

for (const [ability, menu] of Object.entries(menus)) {
  preferred[ability] = remembered()[`${ability}_model`];
  menu.onchange = () => remember(`${ability}_model`, (preferred[ability] = menu.value));
}

document.addEventListener("models", ({ detail }) => {
  models = detail;
  Object.keys(menus).forEach(fill);
});

export const modelFor = (ability) => menus[ability].value || undefined;

export const canSee = (name) =>
  models?.find(({ id }) => id === name)?.capabilities?.includes("see") ?? true;

export function preferModel(name) {
  preferred.chat = name ?? preferred.chat;
  if (models) fill("chat");
}

function fill(ability) {
  const menu = menus[ability];
  // What a model can do is unknown until it has been downloaded, and most can chat.
  const able = models.filter(
    (model) => model.capabilities?.includes(ability) ?? (ability === "chat" && isOnItsWay(model)),
  );
  const chosen =
    able.find(({ id }) => id === preferred[ability]) ??
    able.find(({ id }) => id === menu.value) ??
    able.find(({ status }) => status.value === "loaded") ??
    able[0];
  patch(
    menu,
    chosen ? able.map(({ id }) => new Option(id, id)) : new Option(`No model can ${ability}`, ""),
  );
  if (menu.value !== chosen?.id) menu.value = chosen?.id ?? "";
  view.classList.toggle(`can-${ability}`, Boolean(chosen));
}
