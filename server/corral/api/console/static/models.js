// The server's models, and the menus that offer them.

import { call } from "./api.js";
import { patch } from "./dom.js";

const menus = new Map();

/** From now on, the `<select>` lists the models that have this ability. */
export const offerModels = (menu, ability) => menus.set(menu, ability);

export async function refreshModels(signal) {
  const { data: models } = await call("models", { signal });
  for (const [menu, ability] of menus) fill(menu, ability, models);
  return models;
}

export const isOnItsWay = ({ status }) => ["downloading", "loading"].includes(status.value);

function fill(menu, ability, models) {
  // What a model can do is unknown until it has been downloaded.
  const able = models.filter((model) => model.capabilities?.includes(ability) ?? isOnItsWay(model));
  const options = able.map(({ id }) => new Option(id, id));
  const kept = able.find(({ id }) => id === menu.value);
  const chosen = kept ?? able.find(({ status }) => status.value === "loaded") ?? able[0];
  patch(menu, able.length ? options : new Option(`No model can ${ability}`, ""));
  menu.value = chosen?.id ?? "";
}
