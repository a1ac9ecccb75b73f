// Keeps the view that is shown fresh while it can be seen, and says when the server cannot.

import "./embeddings.js";
import "./rerank.js";
import { byId, h } from "./dom.js";
import { askForKey, keyEvents } from "./keys.js";
import { lookAtActivity } from "./live/view.js";
import { lookAtModels } from "./manage/view.js";
import { isOnItsWay, refreshModels } from "./models.js";
import { lookAtUsage } from "./usage/view.js";

const QUICK_MS = 1000;
const SLOW_MS = 5000;
const NEEDS = { api: "This server needs an API key.", admin: "This view needs the admin key." };

// Each takes one look at the server and draws it. The other views need only the models' names.
const DASHBOARDS = { live: lookAtActivity, models: lookAtModels, usage: lookAtUsage };

const trouble = byId("trouble");
let shown;
let watching;

document.addEventListener("visibilitychange", () => watch(shown));
keyEvents.addEventListener("given", () => watch(shown));

/** `name` is the `data-view` of the view that is now shown. */
export function watch(name) {
  shown = name;
  watching?.abort();
  watching = new AbortController();
  if (!document.hidden) keepFresh(name, watching.signal);
}

async function keepFresh(name, signal) {
  const { classList } = document.querySelector(`[data-view="${name}"]`);
  const dashboard = DASHBOARDS[name];
  let followsOn = false;
  while (!signal.aborted) {
    let isSettled = false;
    try {
      if (dashboard) await dashboard(signal, followsOn);
      else isSettled = !(await refreshModels(signal)).some(isOnItsWay);
      followsOn = true;
      trouble.replaceChildren();
      classList.remove("stale");
    } catch (error) {
      if (signal.aborted) return;
      followsOn = false;
      classList.toggle("stale", Boolean(dashboard));
      if (error.declined) return offerToAsk(error.declined);
      if (trouble.textContent !== error.message) trouble.replaceChildren(error.message);
    }
    await new Promise((resolve) => setTimeout(resolve, isSettled ? SLOW_MS : QUICK_MS));
  }
}

function offerToAsk(kind) {
  const button = h("button", { onclick: () => askForKey(kind) }, "Enter the key");
  trouble.replaceChildren(NEEDS[kind], button);
}
