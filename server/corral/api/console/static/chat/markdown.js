// The Markdown that models write, as DOM nodes. HTML in it stays text, and images are not fetched.

import { h } from "../dom.js";

const DEEPEST = 8;
const FENCE = /^(\s*)(`{3,}|~{3,})[^`]*$/;
const HEADING = /^#{1,6} +(.*)/;
const RULE = /^ {0,3}(-{3,}|\*{3,}|_{3,}) *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^ *\|? *:?-+:? *(\| *:?-+:? *)*\|? *$/;
// Spans are bounded, so that a long run of unmatched marks takes linear time.
const SPAN = new RegExp(
  [
    /`(?<code>[^`\n]{1,500})`/,
    /\*\*(?<strong>[^\s*](?:.{0,500}?\S)??)\*\*/,
    /(?<![\w*])\*(?<em>[^\s*](?:[^*\n]{0,500}[^\s*])?)\*(?![\w*])/,
    /\[(?<label>[^[\]\n]{1,500})\]\((?<href>https?:\/\/[^\s()]{1,2000})\)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

/** Shows a text that grows. Only the blocks whose source has changed are built again. */
export class Markdown {
  node = h("div.prose");
  #sources = [];

  show(text) {
    const found = blocks(text.split(/\r?\n/), 0);
    let same = 0;
    while (same < found.length && found[same].source === this.#sources[same]) same++;
    while (this.node.children.length > same) this.node.lastChild.remove();
    for (const block of found.slice(same)) this.node.append(block.build());
    this.#sources = found.map((block) => block.source);
  }
}

// A reader takes the block that starts at line `at`. It gives that block's end and a function that
// builds it, or nothing if the block is of another kind.
const MARKED = [fence, heading, rule, quote, list, table];

function blocks(lines, depth) {
  const found = [];
  for (let at = 0; at < lines.length;) {
    if (!lines[at].trim()) {
      at++;
      continue;
    }
    const { end, build } = marked(lines, at, depth) ?? paragraph(lines, at, depth);
    found.push({ source: lines.slice(at, end).join("\n"), build });
    at = end;
  }
  return found;
}

function marked(lines, at, depth) {
  for (const read of depth < DEEPEST ? MARKED : []) {
    const block = read(lines, at, depth);
    if (block) return block;
  }
}

const nested = (lines, depth) => blocks(lines, depth + 1).map((block) => block.build());
const indent = (line) => line.length - line.trimStart().length;
const outdented = (line, most) => line.slice(Math.min(most, indent(line)));

/** The first line after `at` that does not go on with the block. */
function endOf(lines, at, goesOn) {
  let end = at + 1;
  while (end < lines.length && goesOn(lines[end], end)) end++;
  return end;
}

function paragraph(lines, at, depth) {
  const end = endOf(lines, at, (line, next) => line.trim() && !marked(lines, next, depth));
  return { end, build: () => h("p", spans(lines.slice(at, end).join("\n"))) };
}

function fence(lines, at) {
  const [, margin, marks] = FENCE.exec(lines[at]) ?? [];
  if (!marks) return;
  const closes = (line) => line.trim().startsWith(marks) && /^[`~]+$/.test(line.trim());
  const end = endOf(lines, at, (line) => !closes(line));
  const code = () => lines.slice(at + 1, end).map((line) => outdented(line, margin.length));
  return { end: end + 1, build: () => h("pre", code().join("\n")) };
}

function heading(lines, at) {
  const match = HEADING.exec(lines[at]);
  if (match) return { end: at + 1, build: () => h("h3", spans(match[1])) };
}

function rule(lines, at) {
  if (RULE.test(lines[at])) return { end: at + 1, build: () => h("hr") };
}

function quote(lines, at, depth) {
  if (!QUOTE.test(lines[at])) return;
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  const inner = () => lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return { end, build: () => h("blockquote", nested(inner(), depth)) };
}

function list(lines, at, depth) {
  const [, margin, start] = ITEM.exec(lines[at]) ?? [];
  if (margin === undefined) return;
  const isInside = (line) => !line.trim() || indent(line) > margin.length;
  const isSibling = (line) => ITEM.test(line) && !ITEM.exec(line)[2] === !start;
  const end = endOf(lines, at, (line) => isInside(line) || isSibling(line));
  const build = () => {
    const node = start ? h("ol", { start }) : h("ul");
    for (let first = at, next; first < end; first = next) {
      next = endOf(lines, first, isInside);
      const width = ITEM.exec(lines[first])[0].length;
      const rest = lines.slice(first + 1, next).map((line) => outdented(line, width));
      node.append(h("li", nested([lines[first].slice(width), ...rest], depth)));
    }
    return node;
  };
  return { end, build };
}

function table(lines, at) {
  const under = lines[at + 1]?.replace(/ +/g, " ") ?? "";
  if (!(lines[at].includes("|") && under.includes("|") && TABLE_RULE.test(under))) return;
  const end = endOf(lines, at, (line) => line.includes("|"));
  const cells = (line) =>
    line
      .trim()
      .replace(/^\||\|$/g, "")
      .split(/(?<!\\)\|/);
  const cell = (tag, text) => h(tag, spans(text.trim().replaceAll("\\|", "|")));
  const row = (tag, line) =>
    h(
      "tr",
      cells(line).map((text) => cell(tag, text)),
    );
  const body = () => lines.slice(at + 2, end).map((line) => row("td", line));
  return { end, build: () => h("table", row("th", lines[at]), body()) };
}

function spans(text) {
  const nodes = [];
  let done = 0;
  for (const match of text.matchAll(SPAN)) {
    nodes.push(text.slice(done, match.index), span(match.groups));
    done = match.index + match[0].length;
  }
  return [...nodes, text.slice(done)];
}

function span({ code, strong, em, label, href }) {
  if (code) return h("code", code);
  if (href) return h("a", { href, title: href, target: "_blank", rel: "noreferrer" }, label);
  return h(strong ? "strong" : "em", spans(strong ?? em));
}
