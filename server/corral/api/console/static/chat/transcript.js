// The open conversation on the page. A message's nodes last for as long as it is shown.

import { copyButton } from "../copy.js";
import { curlCommand } from "../curl.js";
import { byId, h } from "../dom.js";
import { readButton } from "./reading.js";
import { ReplyView, resultsForm } from "./reply.js";
import { PATH, isLeftOut, requestBody, wholeCalls } from "./request.js";
import { SaidView } from "./said.js";

const LEFT_OUT = "Refused, so left out of later requests";

export class Transcript {
  #node = byId("transcript");
  /** By message, `{ view, state }`, where `state` tells whether its foot must be drawn again. */
  #shown = new Map();
  #next = { node: null, after: null };
  #frame;
  #acts;
  #conversation;

  /** `acts` has `say(parent, fields)`, `answer(parent, instead)` and `choose(message)`. */
  constructor(acts) {
    this.#acts = acts;
  }

  /** `running` is the reply that is on its way, if one is. */
  draw(conversation, running) {
    this.#conversation = conversation;
    const path = conversation.path;
    const entry = (message) => this.#shown.get(message) ?? { view: this.#viewOf(message) };
    this.#shown = new Map(path.map((message) => [message, entry(message)]));
    const nodes = [...this.#shown.values()].map(({ view }) => view.node);
    this.#place([...nodes, this.#nextStep(running ? null : path.at(-1))].filter(Boolean));
    this.#node.classList.toggle("busy", Boolean(running));
    path.forEach((message, at) => {
      const shown = this.#shown.get(message);
      const note = isLeftOut(path, at) && LEFT_OUT;
      const isRunning = message === running;
      const state = [
        note,
        isRunning,
        message.ending,
        conversation.versionsOf(message).length,
      ].join();
      if (state === shown.state) return shown.view.drawText?.();
      shown.state = state;
      shown.view.draw({ note, isRunning, actions: this.#actions(message, shown.view) });
    });
  }

  /** A fast model sends many chunks for each frame that the screen can show. */
  grew(reply) {
    if (!this.#shown.has(reply)) return;
    cancelAnimationFrame(this.#frame);
    this.#frame = requestAnimationFrame(() => this.#shown.get(reply)?.view.drawText());
  }

  readAloud(reply) {
    this.#shown.get(reply)?.view.node.querySelector(".read")?.click();
  }

  #viewOf(message) {
    if (message.role === "assistant") return new ReplyView(message);
    return new SaidView(message, this.#conversation);
  }

  #place(nodes) {
    const wanted = new Set(nodes);
    for (const child of [...this.#node.children]) if (!wanted.has(child)) child.remove();
    let place = this.#node.firstChild;
    for (const node of nodes) {
      if (node === place) place = place.nextSibling;
      else this.#node.insertBefore(node, place);
    }
  }

  /** The form for the last reply's calls, or a button if the last message never got a reply. */
  #nextStep(last) {
    const after = last && `${last.id} ${last.ending}`;
    if (after === this.#next.after) return this.#next.node;
    let node = null;
    if (last && last.role !== "assistant") {
      node = h("div", h("button", { onclick: () => this.#acts.answer(last.id) }, "Get a reply"));
    } else if (last && wholeCalls(last).length) {
      const send = (results) => this.#acts.say(last.id, { role: "tool", results });
      node = resultsForm(wholeCalls(last), send);
    }
    this.#next = { node, after };
    return node;
  }

  #actions(message, view) {
    const { role, parent, content, request } = message;
    const conversation = this.#conversation;
    const common = [this.#versions(message), content && copyButton("Copy", () => message.content)];
    if (role !== "assistant") {
      const edit = () => view.edit((fields) => this.#acts.say(parent, fields));
      return [...common, h("button.quiet.edit", { onclick: edit }, "Edit")];
    }
    const body = () => requestBody(request, conversation.upTo(parent), conversation);
    return [
      ...common,
      content && !request.response_format && readButton(view.words),
      copyButton("Copy as curl", () => curlCommand(PATH, body())),
      h("button.quiet.retry", { onclick: () => this.#acts.answer(parent, message) }, "Retry"),
    ];
  }

  #versions(message) {
    const versions = this.#conversation.versionsOf(message);
    const at = versions.indexOf(message);
    const step = (other, ariaLabel, sign) => {
      const onclick = () => {
        if (!other) return;
        this.#acts.choose(other);
        this.#shown.get(other).view.node.querySelector(`[aria-label="${ariaLabel}"]`)?.focus();
      };
      return h("button.quiet", { onclick, ariaLabel, ariaDisabled: !other }, sign);
    };
    if (versions.length < 2) return null;
    return h(
      "span.versions",
      step(versions[at - 1], "Earlier version", "‹"),
      `${at + 1} / ${versions.length}`,
      step(versions[at + 1], "Later version", "›"),
    );
  }
}
