// The server's models, and the menus that offer them.

import { poll } from "./api.js";
import { patch } from "./dom.js";

const menus = new Map();

/** From now on, the `<select>` lists the models that have this ability. */
export const offerModels = (menu, ability) => menus.set(menu, ability);

/** The entries of `/models`. The document's "models" event brings them to the other views. */
export async function refreshModels(signal) {
  const { data: models } = await poll("models", { signal });
  for (const [menu, ability] of menus) fill(menu, ability, models);
  document.dispatchEvent(new CustomEvent("models", { detail: models }));
  return models;
}

export const isOnItsWay = ({ status }) => ["downloading", "loading"].includes(status.value);

function fill(menu, ability, models) {
  // What a model can do is unknown until it has been downloaded.
  const able = models.filter((model) => model.capabilities?.includes(ability));
  const isEarly = models.some(({ status }) => status.value === "downloading");
  const none = isEarly ? "Models are downloading…" : `No model can ${ability}`;
  const options = able.map(({ id }) => new Option(id, id));
  const kept = able.find(({ id }) => id === menu.value);
  const chosen = kept ?? able.find(({ status }) => status.value === "loaded") ?? able[0];
  patch(menu, able.length ? options : new Option(none, ""));
  if (menu.value !== chosen?.id) menu.value = chosen?.id ?? "";
}
