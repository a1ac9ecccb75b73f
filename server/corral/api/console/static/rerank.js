// Documents in the order of their scores.

import { h } from "./dom.js";
import { encoderPanel, linesOf } from "./encoder.js";
import { score } from "./format.js";

encoderPanel({
  name: "rerank",
  ability: "rerank",
  read: (fields) => ({ query: fields.query.value, documents: linesOf(fields.documents) }),
  draw: ({ results }) => [h("h2", "Best first"), h("ol.ranking", results.map(ranked))],
});

const CUT = "Only the start of this one was scored: it is too long for the model's context.";

const ranked = ({ document, relevance_score: share, truncated }) =>
  h(
    "li",
    truncated && h("span.warning", CUT),
    h("p", document.text),
    h("b", score(share)),
    h("div.meter", { style: { "--share": share } }),
  );
