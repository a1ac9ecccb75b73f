// What the panels for embeddings and rerank share: a form, one request and its result.

import { call } from "./api.js";
import { curlButton } from "./curl.js";
import { byId, failure, figure, h, submitOnEnter } from "./dom.js";
import { count, duration } from "./format.js";
import { offerModels } from "./models.js";

export const linesOf = (field) => field.value.split("\n").filter((line) => line.trim());

/**
 * `read(fields)` gives the request's fields, `draw(reply, body)` the nodes for its reply, and
 * `reword(message)` a refusal in the page's terms.
 */
export function encoderPanel({ name, ability, read, draw, reword = (message) => message }) {
  const form = byId(`${name}-form`);
  const result = byId(`${name}-result`);
  const path = `v1/${name}`;
  const texts = form.querySelector("textarea");
  let latest;

  offerModels(form.elements.model, ability);
  submitOnEnter(texts, (event) => event.ctrlKey || event.metaKey);
  texts.oninput = () => texts.setCustomValidity(linesOf(texts).length ? "" : "Write some text.");
  form.onsubmit = async (event) => {
    event.preventDefault();
    latest?.abort();
    const { signal } = (latest = new AbortController());
    const body = { model: form.elements.model.value || undefined, ...read(form.elements) };
    result.ariaBusy = true;
    const [nodes, figures] = await run(body, signal).catch((error) => [
      [failure(reword(error.message))],
      [],
    ]);
    if (signal.aborted) return;
    const foot = h("footer", h("p.figures", figures), h("div.actions", curlButton(path, body)));
    result.replaceChildren(...nodes, foot);
    result.ariaBusy = false;
  };

  async function run(body, signal) {
    const began = performance.now();
    const reply = await call(path, { body, signal });
    const took = figure(duration(performance.now() - began), "round trip");
    const tokens = figure(count(reply.usage.prompt_tokens), "tokens");
    return [draw(reply, body), [h("span.figure", h("b", reply.model)), tokens, took]];
  }
}
