// A reply on the page: its reasoning, words, calls and timings.

import { failure, figure, h, submitOnEnter } from "../dom.js";
import { count, duration, percent, plural, rate } from "../format.js";
import { Markdown } from "./markdown.js";
import { isBlank, wholeCalls } from "./request.js";

const NOTES = {
  stopped: "Stopped",
  length: "Cut at max tokens",
  context_full: "The context is full",
};

export class ReplyView {
  words = new Markdown();
  #reasoning = new Markdown();
  #thoughts = h("details.thoughts", { hidden: true }, h("summary", "Reasoning"));
  #json = h("pre", { hidden: true });
  #calls = h("div.calls");
  #remarks = h("div.remarks");
  #footer = h("footer");
  #reply;
  #isRunning;

  constructor(reply) {
    this.#reply = reply;
    this.#thoughts.append(this.#reasoning.node);
    this.#thoughts.ontoggle = () => this.drawText();
    const parts = [this.#thoughts, this.words.node, this.#json, this.#calls, this.#remarks];
    this.node = h("article.reply", h("h2", reply.request.model), parts, this.#footer);
  }

  /** `actions` are the nodes for its foot. */
  draw({ isRunning, actions }) {
    const reply = this.#reply;
    this.node.ariaBusy = this.#isRunning = isRunning;
    this.drawText();
    if (isRunning) return;
    const whole = wholeCalls(reply).length;
    [...this.#calls.children].forEach((card, at) => card.classList.toggle("cut", at >= whole));
    const warnings = reply.warnings.map((warning) => h("p.warning", warning));
    this.#remarks.replaceChildren(...warnings, ...(reply.error ? [failure(reply.error)] : []));
    const note = noteOn(reply);
    const timings = h("p.figures", note && h("span.note", note), figures(reply.timings));
    this.#footer.replaceChildren(timings, h("div.actions", actions));
  }

  drawText() {
    const { content, reasoning, calls, request } = this.#reply;
    if (this.#thoughts.hidden && reasoning.trim()) {
      Object.assign(this.#thoughts, { hidden: false, open: this.#isRunning });
    }
    if (this.#thoughts.open) this.#reasoning.show(reasoning, !this.#isRunning);
    if (request.response_format) grow(Object.assign(this.#json, { hidden: !content }), content);
    else this.words.show(content, !this.#isRunning);
    calls.forEach(({ name, text }, at) => {
      const card = this.#calls.children[at] ?? this.#calls.appendChild(callCard(name));
      grow(card.lastChild, text);
    });
  }
}

function grow(node, text) {
  const shown = node.firstChild ?? node.appendChild(new Text());
  shown.appendData(text.slice(shown.length));
}

const callCard = (name) => h("div.call", h("p", "Calls ", h("code", name)), h("pre"));

function noteOn(reply) {
  if (!reply.ending) return "Unfinished";
  return NOTES[reply.ending] ?? (isBlank(reply) && !reply.error && "The reply is empty");
}

function figures(timings) {
  if (!timings) return [];
  const { predicted_n: made, cache_n: cached, draft_n: drafted } = timings;
  return [
    made > 1 && figure(rate(timings.predicted_per_second), "tokens/s"),
    figure(duration(timings.time_to_first_token_ms), "to first token"),
    figure(count(made), plural(made, "token")),
    figure(`${count(cached)} of ${count(cached + timings.prompt_n)}`, "prompt tokens cached"),
    drafted > 0 && figure(percent(timings.draft_n_accepted / drafted), "of drafts kept"),
  ];
}

/** The console runs no tools. The user plays them, and `send` gets a result for each call. */
export function resultsForm(calls, send) {
  const fields = calls.map(() => h("textarea.code", { rows: 1, required: true }));
  const labels = calls.map(({ name, text }, at) => {
    const which = calls.length > 1 && [` (${at + 1} of ${calls.length}) `, h("code", text)];
    return h("label", h("span", `Result of ${name}`, which), fields[at]);
  });
  const button = h("button", calls.length > 1 ? "Send results" : "Send result");
  const onsubmit = (event) => {
    event.preventDefault();
    send(calls.map(({ id }, at) => ({ id, content: fields[at].value })));
  };
  for (const field of fields) submitOnEnter(field, (event) => !event.shiftKey);
  return h("form.results", { onsubmit }, h("div", labels), button);
}
