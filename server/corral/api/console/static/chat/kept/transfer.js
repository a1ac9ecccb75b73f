// Conversations as files: JSON that holds everything and can be imported, and Markdown to read.

import { h } from "../../dom.js";
import { Conversation } from "../conversation.js";
import { fenced, promptText } from "../request.js";
import { textOf } from "../text-files.js";
import { VERSION } from "./database.js";
import * as store from "./store.js";

const FORMAT = "corral-conversations";
const DOWNLOAD_MS = 60_000;

function download(title, extension, pieces) {
  const href = URL.createObjectURL(new Blob(pieces, { type: "application/octet-stream" }));
  const name = title.replace(/[^\p{L}\p{M}\p{N}]+/gu, " ").trim() || "conversation";
  h("a", { href, download: `${name}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}

/** `chosen` are entries of the store's list. */
export async function exportJson(title, chosen) {
  const conversations = await Promise.all(chosen.map(store.whole));
  let text;
  try {
    text = JSON.stringify({ format: FORMAT, version: VERSION, conversations });
  } catch {
    // Browsers limit the length of a string, and an import must read the file as one.
    throw new Error("This is too much for one file. Export fewer conversations or pictures.");
  }
  download(title, "json", [text]);
}

export async function exportMarkdown(fields) {
  const { path } = new Conversation(await store.whole(fields));
  const parts = [`# ${fields.title}`, ...path.flatMap(section)].filter(Boolean);
  download(fields.title, "md", [parts.join("\n\n"), "\n"]);
}

function section(message) {
  if (message.role === "tool") {
    return message.results.flatMap(({ content }) => ["## Tool result", fenced(content)]);
  }
  if (message.role === "user") {
    const pictures = message.files.filter((file) => file.picture);
    return ["## You", ...pictures.map(({ name }) => `(Picture: ${name})`), promptText(message)];
  }
  return [
    `## ${message.request.model ?? "Assistant"}`,
    message.reasoning.trim().replace(/^(?=[^])/gm, "> "),
    message.content,
    ...message.calls.flatMap(({ name, text }) => [`Calls \`${name}\``, fenced(text)]),
  ];
}

/** Adds what the browser lacks, and changes nothing that it has. Gives the file's conversations. */
export async function importJson(file) {
  const conversations = conversationsIn(await textOf(file), file.name);
  const known = new Set((await store.list()).map(({ id }) => id));
  for (const { id, title, updated, leaf, messages, pictures } of conversations) {
    const held = new Set((await store.partsOf("messages", id)).map((message) => message.id));
    const fields = known.has(id) ? {} : { title, updated, leaf };
    await store.save(id, { fields, pictures, messages: messages.filter((m) => !held.has(m.id)) });
  }
  return conversations;
}

function conversationsIn(text, name) {
  let data;
  try {
    data = JSON.parse(text);
  } catch {
    throw new Error(`${name} is not JSON, or is cut short.`);
  }
  if (data?.format !== FORMAT) throw new Error(`${name} is not an export from corral.`);
  if (data.version > VERSION) throw new Error(`${name} needs a later release of corral.`);
  if (!listOf(isConversation)(data.conversations)) throw new Error(`${name} is damaged.`);
  return data.conversations;
}

const isText = (value) => typeof value === "string";
const isId = (value) => isText(value) && /^[0-9a-z]+$/.test(value);
const optional = (test) => (value) => value == null || test(value);
const listOf = (test) => (value) => Array.isArray(value) && value.every(test);
const having = (tests) => (value) =>
  value instanceof Object && Object.entries(tests).every(([name, test]) => test(value[name]));

const isCall = having({ id: isText, name: isText, text: isText });
const isFile = (file) =>
  isText(file?.name) && (file.picture ? isId(file.picture) : isText(file.text));
const ROLES = new Map([
  ["tool", having({ results: listOf(having({ id: isText, content: isText })) })],
  ["user", having({ content: isText, files: listOf(isFile) })],
  [
    "assistant",
    having({
      content: isText,
      reasoning: isText,
      calls: listOf(isCall),
      warnings: listOf(isText),
      request: having({ model: optional(isText) }),
    }),
  ],
]);

function isConversation(conversation) {
  const isOwn = (id) => id === conversation.id;
  const isPlaced = having({ conversation: isOwn, id: isId, created: Number.isFinite });
  const isImage = (url) => isText(url) && url.startsWith("data:image/");
  const hasShape = having({
    id: isId,
    title: (title) => isText(title) && title !== "",
    updated: Number.isFinite,
    messages: listOf((message) => isPlaced(message) && ROLES.get(message.role)?.(message)),
    pictures: listOf(having({ conversation: isOwn, id: isId, url: isImage })),
  });
  if (!hasShape(conversation)) return false;
  // A message that is always later than its parent cannot be part of a loop.
  const times = new Map(conversation.messages.map(({ id, created }) => [id, created]));
  const follows = ({ parent, created }) => parent === null || times.get(parent) < created;
  return times.size === conversation.messages.length && conversation.messages.every(follows);
}
