// The list of conversations: search, rename, delete, export and import.

import { confirmed } from "../confirm.js";
import { byId, h } from "../dom.js";
import { count, counted } from "../format.js";
import { kept, list, partsOf, remove, save } from "./kept/store.js";
import { exportJson, exportMarkdown, importJson } from "./kept/transfer.js";
import { tell } from "./notice.js";
import { closeCoveringPanes } from "./panes.js";

const SEARCH_PAUSE_MS = 150;
const MOST_SHOWN = 300;
const CONTEXT_CHARACTERS = 12;
const DAY_MS = 86_400_000;

const rows = byId("conversation-list");
const search = byId("search");
const dialog = byId("conversation-dialog");
const form = dialog.querySelector("form");
let openId;
let drawing = 0;
let timer;

search.oninput = () => {
  clearTimeout(timer);
  timer = setTimeout(draw, SEARCH_PAUSE_MS);
};
kept.addEventListener("change", () => (search.value ? search.oninput() : draw()));
kept.addEventListener("trouble", ({ detail: error }) => {
  const text = error ? troubleText(error) : "";
  if (byId("unsaved").textContent !== text) byId("unsaved").textContent = text;
});

byId("export-all").onclick = async () =>
  exportJson("corral conversations", await list()).catch(complain);
byId("import").onclick = () => byId("import-file").click();
byId("import-file").onchange = async ({ target }) => {
  try {
    const { length } = await importJson(target.files[0]);
    byId("list-status").textContent = `Imported ${counted(length, "conversation")}.`;
  } catch (error) {
    complain(error);
  }
  target.value = "";
};

draw();

/** `id` is that of the open conversation. */
export function showList(id) {
  if (id === openId) return;
  openId = id;
  draw();
}

function complain({ message }) {
  dialog.close();
  closeCoveringPanes();
  tell(message);
}

function troubleText({ name, message }) {
  const rest = "What is new stays in this tab, and can be exported.";
  if (name !== "QuotaExceededError")
    return `The browser cannot keep conversations. ${rest} ${message}`;
  return `The browser's storage is full. ${rest} Delete some conversations to make room.`;
}

async function draw() {
  const turn = ++drawing;
  const words = search.value.split(/\s+/).filter(Boolean);
  const found = words.length ? await matching(words) : await list();
  if (turn !== drawing) return;
  const groups = Map.groupBy(found.slice(0, MOST_SHOWN), ({ updated }) => periodOf(updated));
  const nodes = [...groups].flatMap(([name, all]) => [h("h2", name), h("ul", all.map(row))]);
  const more = found.length - MOST_SHOWN;
  if (more > 0) nodes.push(h("p.hint", `Search to find the ${count(more)} older.`));
  if (!found.length) nodes.push(h("p.hint", words.length ? "Nothing matches." : "None yet."));
  const next = h("div", nodes);
  // While a reply streams the list stays the same, and a click or the focus in it must survive.
  if (rows.firstChild?.isEqualNode(next)) return;
  const focused = rows.contains(document.activeElement) && document.activeElement.id;
  rows.replaceChildren(next);
  if (focused) byId(focused)?.focus();
}

/** The conversations that have each of the words, in any version of any message. */
async function matching(words) {
  const literal = (word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  const patterns = words.map((word) => new RegExp(literal(word), "iu"));
  const messages = Map.groupBy(await partsOf("messages"), (message) => message.conversation);
  return (await list()).flatMap((fields) => {
    const texts = [...(messages.get(fields.id) ?? []).flatMap(textsOf), fields.title];
    const hits = patterns.map((pattern) => texts.find((text) => pattern.test(text)));
    return hits.every(Boolean) ? { ...fields, match: patterns[0].exec(hits[0]) } : [];
  });
}

function textsOf({ content, reasoning, files = [], calls = [], results = [] }) {
  const parts = [...files, ...calls, ...results].flatMap((each) => [
    each.name,
    each.text,
    each.content,
  ]);
  return [content, reasoning, ...parts].filter(Boolean);
}

function periodOf(time) {
  const midnight = (date) => new Date(date).setHours(0, 0, 0, 0);
  const days = Math.round((midnight(Date.now()) - midnight(time)) / DAY_MS);
  if (days < 7) return days < 1 ? "Today" : days < 2 ? "Yesterday" : "Last 7 days";
  return new Date(time).toLocaleDateString("en", { month: "long", year: "numeric" });
}

function row({ id, title, match }) {
  const ariaCurrent = id === openId ? "true" : null;
  const link = { id: `open-${id}`, href: `#chat/${id}`, ariaCurrent, onclick: closeCoveringPanes };
  const options = {
    id: `options-${id}`,
    ariaLabel: `Options for ${title}`,
    onclick: () => manage(id),
  };
  return h(
    "li",
    h("a", link, h("span", title), match && excerpt(match)),
    h("button.quiet", options, "⋯"),
  );
}

function excerpt({ 0: word, index, input }) {
  const start = Math.max(index - CONTEXT_CHARACTERS, 0);
  const after = input.slice(index + word.length, index + word.length + 4 * CONTEXT_CHARACTERS);
  return h("small", start > 0 && "…", input.slice(start, index), h("mark", word), after);
}

async function manage(id) {
  const fields = (await list()).find((each) => each.id === id);
  const { title, markdown, json, erase, cancel } = form.elements;
  title.value = fields.title;
  markdown.onclick = () => exportMarkdown(fields);
  json.onclick = () => exportJson(fields.title, [fields]).catch(complain);
  cancel.onclick = () => dialog.close();
  erase.onclick = async () => {
    dialog.close();
    const text = `“${fields.title}” and all of its versions will be gone from this browser.`;
    if (await confirmed({ title: "Delete the conversation?", text, verb: "Delete for good" })) {
      remove(id);
    }
  };
  form.onsubmit = () => save(id, { fields: { title: title.value.trim() } });
  dialog.showModal();
  title.select();
}
