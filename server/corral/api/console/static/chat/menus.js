// The menus of models for chat, dictation and reading aloud.

import { byId } from "../dom.js";
import { offerModels } from "../models.js";
import { remember, remembered } from "./kept/preferences.js";

const menus = {
  chat: byId("chat-model"),
  transcribe: byId("transcribe-model"),
  speak: byId("speak-model"),
};
const view = menus.chat.closest("[data-view]");
/** What the user chose holds even while that model is missing from the list. */
const preferred = {};
let models = [];

for (const [ability, menu] of Object.entries(menus)) {
  offerModels(menu, ability);
  preferred[ability] = remembered()[`${ability}_model`];
  menu.onchange = () => remember(`${ability}_model`, (preferred[ability] = menu.value));
}

document.addEventListener("models", ({ detail }) => {
  models = detail;
  Object.keys(menus).forEach(showPreferred);
});

export const modelFor = (ability) => menus[ability].value || undefined;

export const canSee = (name) =>
  models.find(({ id }) => id === name)?.capabilities?.includes("see") ?? true;

export function preferModel(name) {
  preferred.chat = name ?? preferred.chat;
  showPreferred("chat");
}

function showPreferred(ability) {
  const menu = menus[ability];
  const option = [...menu.options].find(({ value }) => value === preferred[ability]);
  if (option && !option.selected) option.selected = true;
  view.classList.toggle(`can-${ability}`, menu.value !== "");
}
