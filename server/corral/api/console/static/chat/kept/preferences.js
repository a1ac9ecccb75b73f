// The settings, in localStorage as `{ version, values }`. Each value is a field's text or state.

import { tell } from "../notice.js";

const NAME = "corral-settings";
const VERSION = 1;

export const remembered = () => JSON.parse(localStorage.getItem(NAME))?.values ?? {};

/** The others are read afresh, since another tab may have changed them. */
export function remember(name, value) {
  const values = { ...remembered(), [name]: value };
  try {
    localStorage.setItem(NAME, JSON.stringify({ version: VERSION, values }));
  } catch {
    tell("The browser has no room for this setting. It holds until the page is closed.");
  }
}

export function whenChangedElsewhere(act) {
  addEventListener("storage", ({ key }) => key === NAME && act());
}
