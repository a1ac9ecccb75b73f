// Keeps the view that is shown fresh while it can be seen.

import "./embeddings.js";
import "./rerank.js";
import { byId, h } from "./dom.js";
import { liveView } from "./live/view.js";
import { isOnItsWay, refreshModels } from "./models.js";

const LIVE_MS = 1000;
const UNSETTLED_MS = 2000;

const trouble = byId("trouble");
let shown;
let watching;

document.addEventListener("visibilitychange", () => watch(shown));

/** `name` is the `data-view` of the view that is now shown. */
export function watch(name) {
  shown = name;
  watching?.abort();
  watching = new AbortController();
  if (!document.hidden) keepFresh(name === "live", watching.signal);
}

/** The playground asks only until the models have settled; the live view goes on asking. */
async function keepFresh(isLive, signal) {
  const refresh = isLive ? liveView() : refreshModels;
  while (!signal.aborted) {
    try {
      const models = await refresh(signal);
      trouble.replaceChildren();
      if (!isLive && !models.some(isOnItsWay)) return;
    } catch (error) {
      if (signal.aborted) return;
      if (error.code === "invalid_api_key") return askAgainLater();
      if (trouble.textContent !== error.message) trouble.replaceChildren(error.message);
    }
    await new Promise((resolve) => setTimeout(resolve, isLive ? LIVE_MS : UNSETTLED_MS));
  }
}

function askAgainLater() {
  const button = h("button", { onclick: () => watch(shown) }, "Enter the key");
  trouble.replaceChildren("This server needs an API key.", button);
}
