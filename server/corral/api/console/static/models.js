// The server's models, and the menus that offer them.

import { call } from "./api.js";
import { patch } from "./dom.js";

const menus = new Map();

/** From now on, the `<select>` lists the models that have this ability. */
export const offerModels = (menu, ability) => menus.set(menu, ability);

export async function refreshModels(signal) {
  const models = (await call("models", { signal })).data.map(fromCard);
  for (const [menu, ability] of menus) fill(menu, ability, models);
  return models;
}

const fromCard = (card) => ({
  name: card.id,
  state: card.status === "ready" ? "loaded" : card.status,
  abilities: card.capabilities,
  size: card.meta?.size,
});

function fill(menu, ability, models) {
  // What a model can do may be unknown until it has loaded.
  const able = models.filter(({ abilities }) => abilities?.includes(ability) ?? true);
  const options = able.map(({ name }) => new Option(name, name));
  const kept = able.find(({ name }) => name === menu.value);
  const chosen = kept ?? able.find(({ state }) => state === "loaded") ?? able[0];
  patch(menu, able.length ? options : new Option(`No model can ${ability}`, ""));
  menu.value = chosen?.name ?? "";
}
