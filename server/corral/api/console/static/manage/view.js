// The Models view. Looking at it neither loads a model nor keeps one loaded.

import "./pull.js";
import { Rows } from "../actions.js";
import { poll } from "../api.js";
import { byId } from "../dom.js";
import { refreshModels } from "../models.js";
import { ModelRow } from "./model.js";

const rows = new Rows(byId("served"), () => new ModelRow());

export async function lookAtModels(signal) {
  const [models, { data, store_refusal: refusal }] = await Promise.all([
    refreshModels(signal),
    poll("models/overview", { signal }),
  ]);
  const overviews = new Map(data.map((overview) => [overview.id, overview]));
  rows.show(
    models.map((model) => {
      const overview = overviews.get(model.id);
      return { ...model, overview, deletable: overview?.pulled && !refusal };
    }),
  );
  byId("pull-form").hidden = Boolean(refusal);
  byId("store-refusal").textContent = refusal;
}
