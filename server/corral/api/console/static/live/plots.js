// Speed, latency and cache hits over the last minute: a bar for each interval.

import { h, svg } from "../dom.js";
import { count, duration, percent, rate } from "../format.js";
import { WINDOW_MS, sum } from "./history.js";

// A measure is NaN for an interval in which no request began.
const speed = ({ generated_tokens: made, from, to }) => (1000 * made) / (to - from);
const latency = (grown) => (1000 * grown.first_token_seconds) / grown.first_tokens;
const hits = (grown) => grown.cached_tokens / grown.prompt_tokens;

const PLOTS = [
  {
    title: "Tokens per second",
    colour: "--accent",
    measure: speed,
    format: rate,
    headline: (intervals) => (intervals.length ? speed(intervals.at(-1)) : NaN),
    overall: (totals) => `${count(totals.generated_tokens)} tokens`,
    lowestTop: 10,
  },
  {
    title: "Time to first token",
    colour: "--violet",
    measure: latency,
    format: duration,
    headline: (intervals) => latency(sum(intervals)),
    overall: (totals) => `${duration(latency(totals))} on average`,
    lowestTop: 10,
  },
  {
    title: "Cache hits",
    colour: "--amber",
    measure: hits,
    format: percent,
    headline: (intervals) => hits(sum(intervals)),
    overall: (totals) => `${percent(hits(totals))} of prompt tokens`,
    lowestTop: 1,
  },
];

/** `totals` are those of the loaded models together. */
export const plots = (intervals, totals, now) =>
  PLOTS.map((plot) => {
    const headline = plot.headline(intervals);
    return h(
      "figure.card.plot",
      { style: { "--colour": `var(${plot.colour})` } },
      h("figcaption", plot.title),
      h("b", Number.isNaN(headline) ? "–" : plot.format(headline)),
      h(
        "p.detail",
        totals.first_tokens ? `${plot.overall(totals)} since loading` : "No replies yet",
      ),
      chart(plot, intervals, now),
      h("div.axis", { ariaHidden: true }, h("span", "1 min ago"), h("span", "now")),
    );
  });

function chart({ measure, format, lowestTop }, intervals, now) {
  const shown = intervals.filter((interval) => !Number.isNaN(measure(interval)));
  const top = roundUp(Math.max(lowestTop, ...shown.map(measure)));
  const bars = shown.map((interval) => {
    // A sliver tells a zero that was measured from a time when nobody looked.
    const height = Math.max(measure(interval) / top, 0.02);
    const x = 1 - (now - interval.from) / WINDOW_MS;
    const width = (0.72 * (interval.to - interval.from)) / WINDOW_MS;
    const tip = svg("title", {}, format(measure(interval)));
    return svg("rect", { x, y: 1 - height, width, height }, tip);
  });
  const frame = svg("svg", { viewBox: "0 0 1 1", preserveAspectRatio: "none" }, ...bars);
  return h("div.chart", { ariaHidden: true }, h("span", format(top)), frame);
}

/** To 1, 2 or 5 times a power of ten. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 5, 10].find((step) => step * power >= value);
}
