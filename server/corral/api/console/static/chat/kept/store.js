// The kept conversations. A change stays in memory, and is read from there, until it is written.

import * as database from "./database.js";

const JOURNAL = `corral-unsaved-${database.VERSION}-`;
const ownJournal = JOURNAL + newId();
const otherTabs = new BroadcastChannel("corral-conversations");
/** Each is `{ id, fields, messages, pictures }`, the last two by their own ids. */
const unsaved = new Map();
const failures = new Map();
let writing = Promise.resolve();
let timer;
let persistence;

/** Its "change" events have `{ id, isForeign, isRemoval }`, and "trouble" an error or null. */
export const kept = new EventTarget();
const announce = (type, detail) => kept.dispatchEvent(new CustomEvent(type, { detail }));
const byOwnId = (records) => Object.fromEntries(records.map((each) => [each.id, each]));

takeUpJournals();

otherTabs.onmessage = ({ data }) => {
  announce("change", { ...data, isForeign: true });
  if (data.isRemoval) flush(); // There may now be room for what could not be written.
};

// A page that is closing cannot wait for the database, but localStorage takes its text at once.
addEventListener("pagehide", () => {
  if (unsaved.size) localStorage.setItem(ownJournal, JSON.stringify([...unsaved.values()]));
});
addEventListener("beforeunload", (event) => failures.size && event.preventDefault());
addEventListener("pageshow", ({ persisted }) => persisted && takeUpJournals());
document.addEventListener("visibilitychange", () => document.hidden && flush());

function takeUpJournals() {
  for (const name of Object.keys(localStorage).filter((each) => each.startsWith(JOURNAL))) {
    for (const { id, fields, messages, pictures } of JSON.parse(localStorage[name] ?? "[]")) {
      save(id, { fields, messages: Object.values(messages), pictures: Object.values(pictures) });
    }
    localStorage.removeItem(name);
  }
}

/** `crypto.randomUUID` is missing on plain HTTP. */
export function newId() {
  const words = crypto.getRandomValues(new Uint32Array(3));
  return Array.from(words, (word) => word.toString(36).padStart(7, "0")).join("");
}

/** `change` may have `fields`, `messages` and `pictures`. It is written within `delay` ms. */
export function save(id, change, delay = 0) {
  // The entry is replaced, which tells a write that is under way that there is more to do.
  const earlier = unsaved.get(id);
  const entry = { id, fields: { ...earlier?.fields, ...change.fields } };
  for (const part of database.PARTS) {
    entry[part] = { ...earlier?.[part], ...byOwnId(change[part] ?? []) };
  }
  unsaved.set(id, entry);
  if (delay) timer ??= setTimeout(flush, delay);
  else return flush();
}

function flush() {
  clearTimeout(timer);
  timer = null;
  return (writing = writing.then(writeAll));
}

async function writeAll() {
  for (const id of [...unsaved.keys()]) {
    const entry = unsaved.get(id);
    try {
      await database.write(entry);
      if (unsaved.get(id) === entry) unsaved.delete(id);
      failures.delete(id);
      otherTabs.postMessage({ id });
      // A browser that is short of disk space may delete a site's data, unless asked not to.
      persistence ??= navigator.storage?.persist();
    } catch (error) {
      failures.set(id, error);
    }
    announce("change", { id });
  }
  announce("trouble", [...failures.values()][0] ?? null);
}

export async function remove(id) {
  const erase = async () => {
    unsaved.delete(id);
    failures.delete(id);
    await database.erase(id).catch(report);
  };
  await (writing = writing.then(erase));
  otherTabs.postMessage({ id, isRemoval: true });
  announce("change", { id, isRemoval: true });
  await flush();
}

function report(error) {
  announce("trouble", error);
  return [];
}

/** Each conversation's fields, the latest first. */
export async function list() {
  const waiting = [...unsaved.values()];
  const all = byOwnId(await database.read("conversations").catch(report));
  for (const { id, fields } of waiting) {
    if (all[id] || fields.title) all[id] = { ...all[id], ...fields, id };
  }
  return Object.values(all).sort((a, b) => b.updated - a.updated);
}

/** Whether the database lacks this conversation, and no waiting change would create it. */
export async function isLost(id) {
  if (unsaved.get(id)?.fields.title) return false;
  const lacks = (all) => !all.some((each) => each.id === id);
  return database.read("conversations").then(lacks, () => false);
}

/** The "messages" or "pictures" of the conversation with this `id`, or of all. */
export async function partsOf(part, id) {
  const waiting = [...unsaved.values()].filter((entry) => !id || entry.id === id);
  const stored = await database.read(part, id).catch(report);
  const all = [...stored, ...waiting.flatMap((entry) => Object.values(entry[part]))];
  return Object.values(byOwnId(all));
}

/** The conversation that has these fields, with its messages and pictures. */
export async function whole(fields) {
  const [messages, pictures] = await Promise.all(database.PARTS.map((p) => partsOf(p, fields.id)));
  return { ...fields, messages, pictures };
}

export async function load(id) {
  const fields = (await list()).find((each) => each.id === id);
  return fields && whole(fields);
}
