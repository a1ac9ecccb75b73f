// Documents in the order of their scores.

import { h } from "./dom.js";
import { encoderPanel, linesOf } from "./encoder.js";

encoderPanel({
  name: "rerank",
  ability: "rerank",
  read: (fields) => ({ query: fields.query.value, documents: linesOf(fields.documents) }),
  draw: ({ results }) => [h("h2", "Best first"), h("ol.ranking", results.map(ranked))],
});

const ranked = ({ document, relevance_score: score }) =>
  h(
    "li",
    h("p", document.text),
    h("b", score.toFixed(3)),
    h("div.meter", { style: { "--share": score } }),
  );
