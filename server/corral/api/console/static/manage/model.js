// A model's row: its state, and the buttons that load, unload and delete it.

import { Action } from "../actions.js";
import { call, request } from "../api.js";
import { confirmed } from "../confirm.js";
import { byId, h, patch } from "../dom.js";
import { bytes, counted, moment, parameters, percent } from "../format.js";
import { isOnItsWay } from "../models.js";
import { fitLine, placementLine } from "./fit.js";

const STATES = {
  downloading: "Downloading",
  loading: "Loading",
  loaded: "Loaded",
  unloading: "Unloading",
  unloaded: "Not loaded",
  failed: "Failed",
};

export class ModelRow {
  #title = h("div");
  #chat = h("button.quiet", { onclick: () => this.#openChat() }, "Chat");
  #delete = h("button.quiet", { onclick: () => this.#action.run(() => this.#remove()) }, "Delete");
  #toggle = h("button.toggle", { onclick: () => this.#loadOrUnload() });
  #action = new Action(() => this.#draw());
  #model;
  #buttons = h("div.row", this.#delete, this.#chat, this.#toggle);

  node = h("li", this.#title, this.#buttons, this.#action.node);

  /** `model` is an entry of `/models`. The Models view adds `overview` and `deletable`. */
  show(model) {
    if (model.status.value !== this.#model?.status.value) this.#action.forget();
    this.#action.reconnected();
    this.#model = model;
    this.#draw();
  }

  #draw() {
    const model = this.#model;
    const { fit, placement } = model.overview ?? {};
    patch(
      this.#title,
      h("h3", model.id),
      h("p.detail", state(model.status), facts(model)),
      placement ? placementLine(placement) : fit && fitLine(fit),
    );
    this.#toggle.textContent = this.#verb;
    this.#toggle.ariaLabel = `${this.#verb} ${model.id}`;
    this.#toggle.ariaDisabled = this.#isBusy; // `disabled` would drop the focus.
    this.#chat.ariaLabel = `Chat with ${model.id}`;
    this.#chat.hidden = !(model.overview && model.capabilities?.includes("chat"));
    this.#delete.ariaLabel = `Delete ${model.id}`;
    this.#delete.ariaDisabled = this.#action.isBusy;
    this.#delete.hidden = !model.deletable;
    this.#action.draw(model.status.error);
  }

  get #verb() {
    return this.#model.status.value === "loaded" ? "Unload" : "Load";
  }

  get #isBusy() {
    return this.#action.isBusy || isOnItsWay(this.#model) || Boolean(this.#model.status.unloading);
  }

  #loadOrUnload() {
    if (this.#isBusy) return;
    const verb = this.#verb;
    const { id, open_requests: open } = this.#model;
    this.#action.run(async () => {
      if (verb === "Unload" && open > 0 && !(await mayCutOff(id, open))) return;
      await call(`models/${verb.toLowerCase()}`, { body: { model: id }, admin: true });
    });
  }

  async #remove() {
    const { id } = this.#model;
    const text = "Its files are removed from the server's disk, unless it has another name too.";
    if (!(await confirmed({ title: `Delete ${id}?`, text, verb: "Delete" }))) return;
    await request("api/delete", { method: "DELETE", body: { model: id }, admin: true });
  }

  #openChat() {
    const menu = byId("chat-model");
    menu.value = this.#model.id;
    menu.dispatchEvent(new Event("change"));
    location.hash = "#chat";
  }
}

const mayCutOff = (id, open) =>
  confirmed({
    title: `Unload ${id}?`,
    text:
      `It is serving ${counted(open, "request")}. ` +
      "Any that have not finished within the server's drain_timeout are cut off.",
    verb: "Unload",
  });

function state({ value, failed, unloading, progress }) {
  const name = failed ? "failed" : unloading ? "unloading" : value;
  return h(`span.state.${name}`, STATES[name], progress?.value && ` ${percent(progress.value)}`);
}

function facts({ capabilities = [], meta, overview, status, ...model }) {
  if (status.unloading && model.open_requests > 0) {
    return `waiting for ${counted(model.open_requests, "request")} to finish`;
  }
  const abilities = capabilities.includes("chat")
    ? capabilities.filter((each) => each !== "complete")
    : capabilities;
  const size = overview?.size ?? meta?.size;
  const all = [
    abilities.join(", "),
    overview?.n_params && `${parameters(overview.n_params)} parameters`,
    overview?.weight_type !== "unknown" && overview?.weight_type,
    size && bytes(size),
    model.expires_at && `until ${moment(model.expires_at)}`,
  ];
  return all.filter(Boolean).join(" · ");
}
