// The live view. None of the routes that it reads loads a model or counts as a use of one.

import { call } from "../api.js";
import { byId, patch } from "../dom.js";
import { refreshModels } from "../models.js";
import { activityCards } from "./activity.js";
import { deviceCard } from "./devices.js";
import { History, sum } from "./history.js";
import { ModelRow } from "./model.js";
import { plots } from "./plots.js";

const history = new History();
let rows = new Map();

/** Begins a spell of watching. The result takes one look at the server, and draws it. */
export function liveView() {
  history.interrupt();
  return async (signal) => {
    const [models, status] = await Promise.all([refreshModels(signal), call("status", { signal })]);
    const now = performance.now();
    history.add(status.models, now);
    const totals = sum(status.models.map((each) => each.totals));
    patch(byId("plots"), plots(history.intervals, totals, now));
    patch(byId("activity"), activityCards(status.models));
    showModels(models);
    patch(byId("devices"), (await call("v1/devices", { signal })).data.map(deviceCard));
  };
}

function showModels(models) {
  const same = models.length === rows.size && models.every(({ id }) => rows.has(id));
  if (!same) {
    rows = new Map(models.map(({ id }) => [id, rows.get(id) ?? new ModelRow()]));
    byId("models").replaceChildren(...[...rows.values()].map((row) => row.node));
  }
  for (const model of models) rows.get(model.id).show(model);
}
