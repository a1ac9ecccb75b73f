// The live view. None of the routes that it reads loads a model or counts as a use of one.

import { Rows } from "../actions.js";
import { call, poll } from "../api.js";
import { byId, failure, patch } from "../dom.js";
import { ModelRow } from "../manage/model.js";
import { refreshModels } from "../models.js";
import { activityCards } from "./activity.js";
import { deviceCard } from "./devices.js";
import { History, sum } from "./history.js";
import { plots } from "./plots.js";

const history = new History();
const rows = new Rows(byId("live-models"), () => new ModelRow());
let listingDevices = null;

/** Unless this look `followsOn` from the last, the plots show a gap between them. */
export async function lookAtActivity(signal, followsOn) {
  const [models, status] = await Promise.all([refreshModels(signal), poll("status", { signal })]);
  // This is when the counts were read, however late the answer came.
  const now = 1000 * status.time;
  if (!followsOn) history.interrupt();
  history.add(status.models, now);
  const totals = sum(status.models.map((each) => each.totals));
  patch(byId("plots"), plots(history.intervals, totals, now));
  patch(byId("activity"), activityCards(status.models));
  rows.show(models);
  // A GPU's driver may be slow to answer, and nothing else waits for it.
  listingDevices ??= showDevices().finally(() => (listingDevices = null));
}

async function showDevices() {
  try {
    patch(byId("devices"), (await call("v1/devices")).data.map(deviceCard));
  } catch (error) {
    if (error.code !== "unreachable") patch(byId("devices"), failure(error.message));
  }
}
