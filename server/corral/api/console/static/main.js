// Shows the view that the address names, and keeps it fresh while it can be seen.

import "./chat/view.js";
import "./embeddings.js";
import "./rerank.js";
import { byId, h } from "./dom.js";
import { liveView } from "./live/view.js";
import { isOnItsWay, refreshModels } from "./models.js";

const LIVE_MS = 1000;
const UNSETTLED_MS = 2000;

const views = [...document.querySelectorAll("[data-view]")];
const trouble = byId("trouble");
let watch;

addEventListener("hashchange", show);
document.addEventListener("visibilitychange", show);
show();
if (!views[0].hidden) byId("composer").elements.message.focus();

function show() {
  const chosen = views.find((view) => `#${view.dataset.view}` === location.hash) ?? views[0];
  for (const view of views) view.hidden = view !== chosen;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${chosen.dataset.view}` ? "page" : null;
  }
  document.title = `${chosen.ariaLabel} · corral`;
  watch?.abort();
  watch = new AbortController();
  if (!document.hidden) keepFresh(chosen.dataset.view === "live", watch.signal);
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
  const button = h("button", { onclick: show }, "Enter the key");
  trouble.replaceChildren("This server needs an API key.", button);
}
