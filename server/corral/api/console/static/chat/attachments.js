// The pictures and text files that wait to go with the next message: chosen, pasted or dropped.

import { byId, h } from "../dom.js";
import { counted } from "../format.js";
import { tell } from "./notice.js";
import { bytesOf, textOf } from "./text-files.js";

const MOST_PICTURE_MIB = 32;
const MOST_TEXT_MIB = 8;

const list = byId("attachments");
const chooser = byId("files");
const composer = byId("composer");
const view = composer.closest("[data-view]");
/** By its item in the list, each file as `{ name, url }` or `{ name, text }`. */
const waiting = new Map();
let reading = Promise.resolve();

byId("attach").onclick = () => chooser.click();
chooser.onchange = () => {
  attach(chooser.files);
  chooser.value = "";
};
composer.onpaste = ({ clipboardData: { types, files } }) => {
  // Spreadsheets copy a picture of the cells along with their text.
  if (!types.includes("text/plain")) attach(files);
};
view.ondragover = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  view.classList.add("dropping");
};
view.ondragleave = () => view.classList.remove("dropping");
view.ondrop = (event) => {
  view.classList.remove("dropping");
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
};

/** Whether there are any, once those that were just chosen have been read. */
export const hasAttachments = () => reading.then(() => waiting.size > 0);

export function takeAttachments() {
  const files = [...waiting.values()];
  waiting.clear();
  list.replaceChildren();
  return files;
}

export function sizeOf(text) {
  return counted(text.trimEnd().split("\n").length, "line");
}

function attach([...files]) {
  reading = reading.then(async () => {
    const problems = [];
    for (const file of files) await read(file).then(show, (error) => problems.push(error.message));
    tell(problems.join("\n"));
  });
}

async function read(file) {
  const { name, type, size } = file;
  const isPicture = type.startsWith("image/") && type !== "image/svg+xml";
  const [kind, most] = isPicture ? ["picture", MOST_PICTURE_MIB] : ["text file", MOST_TEXT_MIB];
  if (size > most * 2 ** 20) throw new Error(`${name} is over the ${most} MiB of a ${kind}.`);
  if (isPicture && size)
    return { name, url: await dataUrl(new Blob([await bytesOf(file)], { type })) };
  const text = await textOf(file);
  if (!text.trim()) throw new Error(`${name} is empty.`);
  return { name, text };
}

function show(file) {
  const { name, url, text } = file;
  const remove = h("button", { type: "button", ariaLabel: `Remove ${name}` }, "×");
  const face = url ? h("img", { src: url, alt: name }) : h("p", h("b", name), sizeOf(text));
  const item = h("li", face, remove);
  remove.onclick = () => {
    waiting.delete(item);
    item.remove();
    composer.elements.message.focus();
  };
  waiting.set(item, file);
  list.append(item);
}

const dataUrl = (blob) =>
  new Promise((resolve) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.readAsDataURL(blob);
  });
