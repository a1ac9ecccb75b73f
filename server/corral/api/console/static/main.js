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
  const [name] = location.hash.slice(1).split("/");
  const chosen = views.find((view) => view.dataset.view === name) ?? views[0];
  // The link leads back to the place that was left, such as the open conversation.
  const link = links[views.indexOf(chosen)];
  link.hash = chosen.dataset.view === name ? location.hash : chosen.dataset.view;
  if (!chosen.hidden) return;
  views.forEach((view, at) => {
    view.hidden = view !== chosen;
    links[at].ariaCurrent = view === chosen ? "page" : null;
  });
  link.scrollIntoView({ inline: "center", block: "nearest" });
  document.title = `${chosen.ariaLabel} · corral`;
  watch(chosen.dataset.view);
}
