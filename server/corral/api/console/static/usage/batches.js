// Every key's batches, a page at a time, with their progress.

import { Action, Rows } from "../actions.js";
import { call, poll } from "../api.js";
import { confirmed } from "../confirm.js";
import { byId, h, patch } from "../dom.js";
import { count, counted, moment } from "../format.js";

const STATES = {
  validating: "Validating",
  in_progress: "Running",
  finalizing: "Finishing",
  cancelling: "Cancelling",
  completed: "Completed",
  failed: "Failed",
  expired: "Expired",
  cancelled: "Cancelled",
};

class BatchRow {
  #title = h("div");
  #cancel = h("button", { onclick: () => this.#action.run(() => this.#stop()) }, "Cancel");
  #action = new Action(() => this.#draw());
  #batch;

  node = h("li", this.#title, this.#cancel, this.#action.node);

  show(batch) {
    this.#action.reconnected();
    this.#batch = batch;
    this.#draw();
  }

  #draw() {
    const { id, key, model, endpoint, status, request_counts: lines, ...batch } = this.#batch;
    const done = lines.completed + lines.failed;
    const facts = [
      `${count(lines.completed)} of ${counted(lines.total, "request")} answered`,
      lines.failed && `${count(lines.failed)} failed`,
      counted(batch.usage.total_tokens, "token"),
      `submitted ${moment(batch.created_at)}`,
    ];
    const isOpen = ["validating", "in_progress"].includes(status);
    patch(
      this.#title,
      h("h3", [key, model, endpoint].filter(Boolean).join(" · ")),
      h("p.detail", h(`span.state.${status}`, STATES[status]), facts.filter(Boolean).join(" · ")),
      h("p.detail", h("code", id)),
      isOpen && h("div.meter", { style: { "--share": done / (lines.total || 1) } }),
    );
    this.#cancel.hidden = !isOpen;
    this.#cancel.ariaLabel = `Cancel ${id}`;
    this.#cancel.ariaDisabled = this.#action.isBusy;
    this.#action.draw();
  }

  async #stop() {
    const text = "Its owner keeps the results so far. The other requests are not run.";
    if (!(await confirmed({ title: "Stop this batch?", text, verb: "Stop it" }))) return;
    await call(`status/batches/${this.#batch.id}/cancel`, { method: "POST", admin: true });
  }
}

const rows = new Rows(byId("batches"), () => new BatchRow());
/** The id after which each older page begins, up to the page that is shown. */
const cursors = [];

export async function lookAtBatches(signal) {
  const depth = cursors.length;
  const path = `status/batches?after=${cursors.at(-1) ?? ""}`;
  const { data, has_more: hasMore, last_id: last } = await poll(path, { signal, admin: true });
  rows.show(data);
  byId("no-batches").hidden = data.length > 0;
  // A second click before the next look must not turn a second page.
  const older = () => cursors.splice(depth, Infinity, last);
  const newer = () => cursors.splice(depth - 1);
  Object.assign(byId("older-batches"), { hidden: !hasMore, onclick: older });
  Object.assign(byId("newer-batches"), { hidden: depth === 0, onclick: newer });
}
