// The table of `/usage`.

import { poll } from "../api.js";
import { byId, h, patch } from "../dom.js";
import { count } from "../format.js";

const DAY_MS = 86_400_000;
const GROUPS = { key: "Key", model: "Model", day: "Day" };
const COUNTS = {
  requests: "Requests",
  prompt_tokens: "Prompt",
  cached_tokens: "Cached",
  completion_tokens: "Output",
};

const { days, by } = byId("usage-form").elements;

const tokens = (row) => row.prompt_tokens + row.completion_tokens;

export async function lookAtTokens(signal) {
  const groups = by.value.split(" ");
  const query = new URLSearchParams(groups.map((group) => ["by", group]));
  if (days.value) {
    const first = new Date(Date.now() - (days.value - 1) * DAY_MS);
    query.set("since", first.toISOString().slice(0, "YYYY-MM-DD".length));
  }
  const { data } = await poll(`usage?${query}`, { signal, admin: true });
  const nothing = h("p.empty", "No requests in this time.");
  patch(byId("usage-table"), data.length ? table(data, groups) : nothing);
}

function table(data, groups) {
  const names = Object.keys(COUNTS);
  const total = (name) => data.reduce((sum, row) => sum + row[name], 0);
  const most = data.reduce((largest, row) => Math.max(largest, tokens(row)), 1);
  const sorted = data.toSorted((a, b) => b.day?.localeCompare(a.day) ?? tokens(b) - tokens(a));
  const head = h(
    "tr",
    groups.map((group) => h("th.name", { scope: "col" }, GROUPS[group])),
    h("td.share"),
    names.map((name) => h("th", { scope: "col" }, COUNTS[name])),
  );
  const body = sorted.map((row) =>
    h(
      "tr",
      groups.map((group) => h("th.name", { scope: "row" }, row[group])),
      h("td.share", h("div.meter", { style: { "--share": tokens(row) / most } })),
      names.map((name) => h("td", count(row[name]))),
    ),
  );
  const foot = h(
    "tr",
    h("th.name", { scope: "row", colSpan: groups.length }, "Total"),
    h("td.share"),
    names.map((name) => h("td", count(total(name)))),
  );
  return h("table.counts", h("thead", head), h("tbody", body), h("tfoot", foot));
}
