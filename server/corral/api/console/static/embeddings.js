// Texts as vectors: a glimpse of each, and the cosine of every pair.

import { h, svg } from "./dom.js";
import { cosine, count } from "./format.js";
import { encoderPanel, linesOf } from "./encoder.js";

const MOST_COLUMNS = 8;
const MOST_BARS = 64;

encoderPanel({
  name: "embeddings",
  ability: "embed",
  read: (fields) => ({ input: linesOf(fields.texts) }),
  // The API counts its inputs from 0, and the table counts from 1.
  reword: (message) => message.replace(/^Input (\d+)/, (_, index) => `Text ${Number(index) + 1}`),
  draw({ data }, { input }) {
    const vectors = data.map((each) => each.embedding);
    const columns = vectors.slice(0, MOST_COLUMNS);
    const numbers = columns.map((_, at) => h("th", { scope: "col" }, `${at + 1}`));
    const head = h("tr", h("td"), h("td", `${count(vectors[0].length)} dimensions`), numbers);
    const rows = vectors.map((vector, at) =>
      h(
        "tr",
        h("th", { scope: "row" }, `${at + 1}`),
        h("td.text", h("p", input[at]), glimpse(vector)),
        columns.map((other) => likeness(vector, other)),
      ),
    );
    return [h("h2", "Cosine similarity"), h("div.wide", h("table.matrix", head, rows))];
  },
});

/** The server's vectors have unit length, so their dot product is their cosine. */
function likeness(vector, other) {
  const product = vector.reduce((sum, value, at) => sum + value * other[at], 0);
  return h("td.cosine", { style: { "--share": Math.max(product, 0) } }, cosine(product));
}

function glimpse(vector) {
  const values = vector.slice(0, MOST_BARS);
  const largest = Math.max(...values.map(Math.abs)) || 1;
  const bars = values.map((value, at) => `M${at + 0.5} 0V${-value / largest}`).join("");
  const frame = { viewBox: `0 -1 ${values.length} 2`, preserveAspectRatio: "none" };
  return svg("svg", { ...frame, "aria-hidden": true }, svg("path", { d: bars }));
}
