// Shows the view that the address names.

import "./chat/view.js";
import { byId, h } from "./dom.js";
import { watch } from "./watch.js";

const views = [...document.querySelectorAll("[data-view]")];
const links = views.map((view) => h("a", { href: `#${view.dataset.view}` }, view.ariaLabel));

document.querySelector(".top nav").append(...links);
addEventListener("hashchange", show);
show();
if (!views[0].hidden) byId("composer").elements.message.focus();

function show() {
  const chosen = views.find((view) => `#${view.dataset.view}` === location.hash) ?? views[0];
  views.forEach((view, at) => {
    view.hidden = view !== chosen;
    links[at].ariaCurrent = view === chosen ? "page" : null;
  });
  document.title = `${chosen.ariaLabel} · corral`;
  watch(chosen.dataset.view);
}
