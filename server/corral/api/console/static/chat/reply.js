// One reply: its chunks folded into a message, and that message on the page.

import { copyButton } from "../copy.js";
import { failure, figure, h, patch } from "../dom.js";
import { count, duration, percent, plural, rate } from "../format.js";
import { Markdown } from "./markdown.js";

export class Reply {
  message = { role: "assistant", content: "" };
  #reasoning = new Markdown();
  #thoughts = h("details.thoughts", { hidden: true }, h("summary", "Reasoning"));
  #words = new Markdown();
  #json = h("pre", { hidden: true });
  #calls = h("div.calls");
  #isJson;
  #finish = {};
  #timings;
  #frame;

  /** `request` is the body that asks for this reply. */
  constructor(request) {
    this.#isJson = Boolean(request.response_format);
    this.#thoughts.append(this.#reasoning.node);
    const parts = [this.#thoughts, this.#words.node, this.#json, this.#calls];
    this.node = h("article.reply", { ariaBusy: true }, h("h2", request.model), parts);
  }

  get isEmpty() {
    return !(this.message.content || this.message.reasoning_content || this.message.tool_calls);
  }

  add({ choices: [choice], timings }) {
    const { content = "", reasoning_content: thought, tool_calls: calls = [] } = choice.delta;
    const message = this.message;
    message.content += content;
    if (thought) message.reasoning_content = (message.reasoning_content ?? "") + thought;
    for (const { index, ...call } of calls) {
      message.tool_calls ??= [];
      if (call.id) message.tool_calls[index] = call;
      else message.tool_calls[index].function.arguments += call.function.arguments;
    }
    if (choice.finish_reason) this.#finish = choice;
    this.#timings = timings;
    // A fast model sends many chunks for each frame that the screen can show.
    this.#frame ??= requestAnimationFrame(() => this.#draw());
  }

  /** `error` is what broke the reply off, if anything did. `actions` are buttons for its foot. */
  end({ error, stopped }, actions) {
    this.#draw();
    this.node.ariaBusy = false;
    // A call that was cut short has no valid arguments, and cannot go back to the model.
    if (this.#finish.finish_reason !== "tool_calls") delete this.message.tool_calls;
    if (error) this.node.append(failure(error.message));
    const note = stopped ? "Stopped" : cutShort(this.#finish);
    const copy = this.message.content && copyButton("Copy", () => this.message.content);
    const timings = h("p.figures", note && h("span.note", note), figures(this.#timings));
    this.node.append(h("footer", timings, h("div.actions", copy, actions)));
  }

  #draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = null;
    const { content, reasoning_content: reasoning = "", tool_calls: calls = [] } = this.message;
    if (reasoning.trim() && this.#thoughts.hidden) {
      Object.assign(this.#thoughts, { hidden: false, open: true });
    }
    this.#reasoning.show(reasoning);
    if (this.#isJson) Object.assign(this.#json, { textContent: content, hidden: !content });
    else this.#words.show(content);
    patch(this.#calls, calls.map(callCard));
  }
}

const callCard = ({ function: call }) =>
  h("div.call", h("p", "Calls ", h("code", call.name)), h("pre", call.arguments));

function cutShort({ finish_reason: reason, context_full: full }) {
  if (reason === "length") return full ? "The context is full" : "Cut at max tokens";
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
