// The pictures that wait to go with the next message: chosen, pasted or dropped.

import { byId, h } from "../dom.js";

const list = byId("pictures");
const chooser = byId("picture-files");
const composer = byId("composer");

byId("attach").onclick = () => chooser.click();
chooser.onchange = () => {
  attach(chooser.files);
  chooser.value = "";
};
composer.onpaste = (event) => {
  // Spreadsheets copy a picture of the cells along with their text.
  if (!event.clipboardData.types.includes("text/plain")) attach(event.clipboardData.files);
};
composer.ondragover = (event) => event.preventDefault();
composer.ondrop = (event) => {
  if (event.dataTransfer.files.length) event.preventDefault();
  attach(event.dataTransfer.files);
};

export const hasPictures = () => list.children.length > 0;

/** Their data URLs. The composer is left with none. */
export function takePictures() {
  const urls = [...list.querySelectorAll("img")].map((image) => image.src);
  list.replaceChildren();
  return urls;
}

async function attach(files) {
  for (const file of [...files].filter(({ type }) => type.startsWith("image/"))) {
    const remove = h("button", { type: "button", ariaLabel: `Remove ${file.name}` }, "×");
    const item = h("li", h("img", { src: await dataUrl(file), alt: file.name }), remove);
    remove.onclick = () => {
      item.remove();
      composer.elements.message.focus();
    };
    list.append(item);
  }
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(file);
  });
}
