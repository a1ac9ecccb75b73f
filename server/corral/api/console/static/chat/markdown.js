// Shows Markdown that grows. The server parses it into a tree, and no string is ever read as HTML.

import { call } from "../api.js";
import { copyButton } from "../copy.js";
import { h } from "../dom.js";

const PAUSE_MS = 80;
const TIMEOUT_MS = 15_000;
// An open block longer than this is parsed again only when it has grown by a share of its length,
// which keeps the work linear. The text in between is shown as it is.
const SHORT_CHARACTERS = 4096;
const GROWTH = 1 / 16;
const ENDS_OF_TEXT = "p, pre, li, ul, ol, blockquote, .listing";

/** Texts are parsed one at a time, the newest first, so that they leave connections for a chat. */
const waiting = [];
const failed = new Set();
let working = null;

// The list of models arrives when the server is back, or when its key has been given.
document.addEventListener("models", () => {
  for (const markdown of failed) markdown.format();
  failed.clear();
});

async function work() {
  for (let next; (next = waiting.pop());) {
    if (await next.parse()) continue;
    for (const markdown of [next, ...waiting.splice(0)]) failed.add(markdown);
  }
  working = null;
}

export class Markdown {
  node = h("div.prose");
  #text = "";
  #isWhole = false;
  /** The characters and blocks that more text cannot change. They are not sent again. */
  #settled = { length: 0, blocks: 0 };
  /** How much of the text the server has been asked about, and how much of it is on the page. */
  #asked = 0;
  #shown = 0;
  #isFinal = false;
  #isPlain = false;
  #timer;

  /** `text` begins with the text that was given before. */
  show(text, isWhole) {
    if (text.length === this.#text.length && isWhole === this.#isWhole) return;
    const isFirst = !this.#text;
    [this.#text, this.#isWhole, this.#isFinal] = [text, isWhole, false];
    if (!text) return;
    if (isFirst || this.#isPlain || this.#openLength > SHORT_CHARACTERS) this.#appendPlain();
    if (isWhole) this.format();
    else if (!this.#isPlain) this.#timer ??= setTimeout(() => this.format(), PAUSE_MS);
  }

  get #openLength() {
    return this.#asked - this.#settled.length;
  }

  format() {
    clearTimeout(this.#timer);
    this.#timer = null;
    if (!waiting.includes(this)) waiting.push(this);
    working ??= Promise.resolve().then(work);
  }

  /** The text that a reader would say, which leaves out the listings of code. */
  async spoken() {
    this.format();
    await working;
    const parts = this.node.querySelectorAll("p, h1, h2, h3, h4, h5, h6, tr");
    return Array.from(parts, (part) => part.innerText.replaceAll("\t", ", ")).join("\n\n");
  }

  /** Gives false if the server could not be asked. */
  async parse() {
    const [text, isWhole] = [this.#text, this.#isWhole];
    const isDue =
      this.#openLength <= SHORT_CHARACTERS ||
      text.length - this.#asked >= GROWTH * this.#openLength;
    if (!this.node.isConnected || this.#isFinal || !(isWhole || isDue)) return true;
    // A link's definition may stand anywhere, so the finished text is parsed whole, once.
    const from = isWhole ? { length: 0, blocks: 0 } : this.#settled;
    // Some blocks drop white space at their end, so it is held back until more text follows.
    const body = { text: text.slice(from.length).trimEnd().toWellFormed() };
    try {
      const tree = await call("console/markdown", {
        body,
        signal: AbortSignal.timeout(TIMEOUT_MS),
      });
      this.#draw(tree, text, from);
      [this.#isPlain, this.#isFinal] = [false, isWhole && text === this.#text];
      if (this.#openLength > SHORT_CHARACTERS) this.#appendPlain();
      return true;
    } catch (error) {
      this.#isPlain = true;
      this.#appendPlain();
      return error.status === 400; // The text is past a limit, so asking again would not help.
    }
  }

  #draw({ blocks, settled }, text, from) {
    const old = [...this.node.children].slice(from.blocks);
    blocks.map(build).forEach((block, at) => {
      // A block that is the same stays, and so does the reader's selection in it.
      if (!old[at]) this.node.append(block);
      else if (!old[at].isEqualNode(block)) old[at].replaceWith(block);
    });
    for (const block of old.slice(blocks.length)) block.remove();
    const lineEnd = /\r\n?|\n/g;
    lineEnd.lastIndex = from.length;
    for (let line = 0; line < settled.lines; line++) lineEnd.exec(text);
    this.#settled = { length: lineEnd.lastIndex, blocks: from.blocks + settled.blocks };
    this.#asked = text.length;
    this.#shown = text.trimEnd().length;
  }

  #appendPlain() {
    if (this.#shown === this.#text.length) return;
    let end = this.node;
    while (end.lastChild?.matches?.(ENDS_OF_TEXT)) end = end.lastChild;
    if (!end.matches("p, pre")) end = end.appendChild(h("p"));
    end.append(this.#text.slice(this.#shown));
    this.#shown = this.#text.length;
  }
}

function build(element) {
  if (typeof element === "string") return element;
  const [tag, properties, ...children] = element;
  const nodes = children.map(build);
  if (tag === "pre") return listing(properties.language, h("pre", nodes));
  if (tag !== "a") return h(tag, properties, nodes);
  // The address is the tooltip, since a link's own words and title may mislead.
  return h(
    "a",
    { ...properties, title: properties.href, target: "_blank", rel: "noreferrer" },
    nodes,
  );
}

function listing(language, code) {
  const copy = copyButton("Copy code", () => code.textContent);
  return h("div.listing", h("header", h("span", language), copy), code);
}
