// Adding a model: a look at its repository, and then the download with its progress.

import { call, lines } from "../api.js";
import { byId, failure, h, patch } from "../dom.js";
import { bytes, percent } from "../format.js";
import { fitLine } from "./fit.js";

const form = byId("pull-form");
const panel = byId("pull-preview");
const pulls = byId("pulls");
let looking;

// The server ends a pull when its client leaves.
addEventListener("beforeunload", (event) => {
  if (pulls.querySelector("[aria-busy=true]")) event.preventDefault();
});

form.elements.source.oninput = clearPreview;
form.onsubmit = async (event) => {
  event.preventDefault();
  clearPreview();
  const { signal } = (looking = new AbortController());
  const model = form.elements.source.value.trim();
  panel.replaceChildren(h("p.detail", "Looking at the repository…"));
  const options = { body: { model }, signal, admin: true };
  const nodes = await call("models/preview", options).then(
    (preview) => [offer(model, preview)],
    (error) => (error.declined ? [] : [failure(error.message)]),
  );
  if (!signal.aborted) panel.replaceChildren(...nodes);
};

function clearPreview() {
  looking?.abort();
  panel.replaceChildren();
}

function offer(model, { name, files, download_size: size, imported, fit }) {
  const facts = [
    files.length > 3 ? `${files[0]} and ${files.length - 1} more files` : files.join(", "),
    size !== null && `${bytes(size)} to download`,
    imported && "imported after the download",
  ];
  const unknown = "The listing gives no sizes, so whether it fits is known after the download.";
  const isTooLarge = fit?.verdict === "too_large";
  const onclick = () => {
    form.reset();
    clearPreview();
    pull(model, name);
  };
  return h(
    "div.entry",
    h(
      "div",
      h("h3", name),
      h("p.detail", facts.filter(Boolean).join(" · ")),
      fit ? fitLine(fit) : h("p.detail", unknown),
    ),
    isTooLarge ? h("button", { onclick }, "Pull anyway") : h("button.primary", { onclick }, "Pull"),
  );
}

async function pull(model, name) {
  const cancel = new AbortController();
  const progress = h("div");
  const button = h("button", { ariaLabel: `Cancel the pull of ${name}` }, "Cancel");
  const row = pulls.appendChild(h("li", progress, button));
  const draw = (...nodes) => patch(progress, h("h3", name), ...nodes);
  button.onclick = (event) => {
    if (event.detail > 1) return; // The second click of a double click on Pull lands here.
    cancel.abort();
    row.remove();
  };
  draw();
  row.ariaBusy = true;
  try {
    await follow(model, cancel.signal, (report) => draw(...progressOf(report)));
    row.remove();
  } catch (error) {
    draw(failure(error.message));
    Object.assign(button, { textContent: "Dismiss", ariaLabel: null });
  }
  row.ariaBusy = false;
}

async function follow(model, signal, onReport) {
  for await (const report of lines("api/pull", { body: { model }, signal, admin: true })) {
    if (report.status === "success") return;
    onReport(report);
  }
  throw new Error("The connection closed before the pull had finished. Try it again.");
}

function progressOf({ status, completed, total }) {
  if (!total) return [h("p.detail", status)];
  const share = completed / total;
  const bar = { role: "progressbar", ariaLabel: status, ariaValueNow: Math.round(100 * share) };
  return [
    h("p.detail", `${status} · ${percent(share)} of ${bytes(total)}`),
    h("div.meter", { ...bar, style: { "--share": share } }),
  ];
}
