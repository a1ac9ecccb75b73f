// What the user said or gave as tools' results, on the page, and the form that edits it.

import { h, submitOnEnter } from "../dom.js";
import { sizeOf } from "./attachments.js";

export class SaidView {
  #bubble;
  #footer = h("footer");
  #message;

  constructor(message, conversation) {
    this.#message = message;
    this.#bubble =
      message.role === "tool"
        ? h("div.said", message.results.flatMap(result))
        : h(
            "div.said",
            message.files.map((file) => attached(file, conversation)),
            message.content && h("p", message.content),
          );
    this.node = h("article.turn", { ariaLabel: "You" }, this.#bubble, this.#footer);
  }

  /** `actions` are the nodes for its foot. */
  draw({ note, actions }) {
    this.#footer.replaceChildren(h("span.note", note), h("div.actions", actions));
  }

  /** `send` gets the fields of the new version. */
  edit(send) {
    const { role, content, files, results } = this.#message;
    const fields = (results ?? [{ content }]).map(({ content: value }) =>
      h("textarea", { value, ariaLabel: "Edited text", required: !files?.length }),
    );
    const cancel = () => {
      form.replaceWith(this.#bubble, this.#footer);
      this.#footer.querySelector(".edit").focus();
    };
    const row = h(
      "div.row",
      h("span.hint", "The earlier version is kept."),
      h("button.quiet", { type: "button", onclick: cancel }, "Cancel"),
      h("button.primary", "Send again"),
    );
    const form = h("form.editing", fields, row);
    form.onkeydown = (event) => {
      if (event.key !== "Escape") return;
      event.stopPropagation();
      cancel();
    };
    form.onsubmit = (event) => {
      event.preventDefault();
      const edited = results?.map(({ id }, at) => ({ id, content: fields[at].value }));
      send(edited ? { role, results: edited } : { role, files, content: fields[0].value });
    };
    for (const field of fields) submitOnEnter(field, (event) => !event.shiftKey);
    this.node.replaceChildren(form);
    fields[0].focus();
  }
}

const result = ({ content }) => [h("h2", "Tool result"), h("pre", content)];

function attached({ name, text, picture }, conversation) {
  if (picture) return h("img", { src: conversation.pictureUrl(picture), alt: name });
  const summary = h("summary", h("b", name), h("span", sizeOf(text)));
  return h("details.file", summary, h("pre", { tabIndex: 0 }, text));
}
