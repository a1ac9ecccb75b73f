// A message above the composer, about something that did not work.

import { byId, h } from "../dom.js";

const notice = byId("notice");

/** `actions` are buttons. With no text, the message goes away. */
export function tell(text, ...actions) {
  const dismiss = h("button.quiet", { onclick: () => tell("") }, "Dismiss");
  notice.replaceChildren(...(text ? [h("p", text), ...actions, dismiss] : []));
}
