// What the user says: messages on the page, and the form for tools' results.

import { h, submitOnEnter } from "../dom.js";

/** Pictures go before the text, where most models were trained to find them. */
export function userMessage(text, pictures) {
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  if (text) parts.push({ type: "text", text });
  return { role: "user", content: pictures.length ? parts : text };
}

export function bubble({ role, content }) {
  if (role === "tool") return h("article.said", h("h2", "Tool result"), h("pre", content));
  const parts = typeof content === "string" ? [{ text: content }] : content;
  const shown = ({ text, image_url: image }) =>
    image ? h("img", { src: image.url, alt: "Attached image" }) : h("p", text);
  return h("article.said", { ariaLabel: "You" }, parts.map(shown));
}

/** The console runs no tools. The user plays them, and `send` gets a message for each call. */
export function resultsForm(calls, send) {
  const fields = calls.map(() => h("textarea.code", { rows: 1, required: true }));
  const labels = calls.map((call, at) => h("label", `Result of ${call.function.name}`, fields[at]));
  const button = h("button", calls.length > 1 ? "Send results" : "Send result");
  const onsubmit = (event) => {
    event.preventDefault();
    send(
      calls.map(({ id }, at) => ({ role: "tool", tool_call_id: id, content: fields[at].value })),
    );
  };
  for (const field of fields) submitOnEnter(field, (event) => !event.shiftKey);
  return h("form.results", { onsubmit }, h("div", labels), button);
}
