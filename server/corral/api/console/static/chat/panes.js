// The list of conversations and the settings, which stand beside the chat where there is room.

import { byId } from "../dom.js";
import { remember, remembered } from "./kept/preferences.js";

const ROOM = {
  conversations: matchMedia("(width >= 56rem)"),
  settings: matchMedia("(width >= 76rem)"),
};

for (const [name, room] of Object.entries(ROOM)) {
  room.onchange = () => showPane(name, room.matches && (remembered()[`shows_${name}`] ?? true));
  room.onchange();
  byId(`show-${name}`).onclick = () => {
    const isShown = byId(name).hidden;
    closeCoveringPanes();
    showPane(name, isShown);
    if (room.matches) remember(`shows_${name}`, isShown);
  };
}

byId("scroller").addEventListener("click", closeCoveringPanes);

export function showPane(name, isShown) {
  byId(name).hidden = !isShown;
  byId(`show-${name}`).ariaExpanded = isShown;
}

export function closeCoveringPanes() {
  for (const [name, room] of Object.entries(ROOM)) if (!room.matches) showPane(name, false);
}
