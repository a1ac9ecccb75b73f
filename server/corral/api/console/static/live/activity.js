// What a loaded model is doing: its KV memory, its slots and its requests.

import { figure, h } from "../dom.js";
import { count, duration, plural, rate } from "../format.js";

const MOST_SLOTS = 64;
const SLOTS_IN_A_ROW = 32;
const MOST_REQUESTS = 8;
const STATES = {
  generating: "Generating",
  processing_prompt: "Reading",
  queued: "Queued",
  waiting_for_model: "Waiting for the model",
};
const MEANINGS = {
  live: "Held by one running request",
  shared: "Held by several running requests, and stored once",
  cached: "Left by finished requests, for later ones to reuse",
  free: "Unused",
};

/** A card for each entry of `/status` that has something to show. An encoder has no KV memory. */
export function activityCards(entries) {
  const hasNews = (each) => each.kv.size || each.requests.length || each.silent_seconds;
  const shown = entries.filter(hasNews);
  return shown.length ? shown.map(card) : h("p.card.empty", "No chat model is loaded.");
}

const card = (slots) =>
  h(
    "article.card",
    h("h3", slots.model),
    slots.silent_seconds > 0 && silence(slots.silent_seconds),
    slots.kv.size > 0 && h("div.gauges", memory(slots.kv), occupancy(slots)),
    slots.requests.length ? requests(slots.requests) : h("p.idle", "No requests are running."),
  );

const silence = (seconds) =>
  h("p.warning", `Its worker has not answered for ${count(seconds)} s. The figures are stale.`);

const gauge = (title, detail, drawing, legend) =>
  h("div", h("h4", title, h("span", detail)), drawing, h("p.figures", legend));

function memory({ size, live, shared, cached }) {
  const parts = Object.entries({ live: live - shared, shared, cached, free: size - live - cached });
  const bar = parts
    .filter(([, cells]) => cells > 0)
    .map(([kind, cells]) => h(`i.${kind}`, { style: { "flex-grow": cells } }));
  const legend = parts.map(([kind, cells]) =>
    h(`span.key.${kind}`, { title: MEANINGS[kind] }, figure(count(cells), kind)),
  );
  return gauge("KV memory", `${count(size)} tokens`, h("div.memory", bar), legend);
}

function occupancy({
  n_parallel: all,
  active_slots: active,
  queued_requests: queued,
  preemptions,
}) {
  const length = Math.min(all, MOST_SLOTS);
  const taken = Math.ceil((active * length) / all);
  const cells = Array.from({ length }, (_, at) => h(at < taken ? "i.live" : "i.free"));
  const style = { "--columns": Math.min(length, SLOTS_IN_A_ROW) };
  const legend = [
    figure(count(active), "running"),
    figure(count(queued), "queued"),
    preemptions > 0 && figure(count(preemptions), plural(preemptions, "preemption")),
  ];
  return gauge("Slots", count(all), h("div.slots", { style }, cells), legend);
}

function requests(all) {
  const order = Object.keys(STATES);
  const sorted = all.toSorted((a, b) => order.indexOf(a.state) - order.indexOf(b.state));
  const titles = ["Request", "State", "Prompt", "Output", "Tokens/s", "Time"];
  const head = h(
    "tr",
    titles.map((title) => h("th", { scope: "col" }, title)),
  );
  const more = all.length - MOST_REQUESTS;
  const caption = more > 0 && h("caption", `and ${count(more)} more`);
  return h("div.wide", h("table.requests", caption, head, sorted.slice(0, MOST_REQUESTS).map(row)));
}

function row(request) {
  const cells = [
    `${request.request_id || "–"}`,
    h(`span.state.${request.state}`, STATES[request.state]),
    request.prompt_length ? count(request.prompt_length) : "–",
    count(request.tokens_generated),
    request.tokens_per_second ? rate(request.tokens_per_second) : "–",
    duration(request.elapsed_ms),
  ];
  return h(
    "tr",
    cells.map((cell) => h("td", cell)),
  );
}
