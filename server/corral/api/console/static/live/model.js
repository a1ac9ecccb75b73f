// A model's row. It lasts from one look to the next, so that its button keeps the focus.

import { call } from "../api.js";
import { failure, h, patch } from "../dom.js";
import { bytes, clock, percent } from "../format.js";
import { isOnItsWay } from "../models.js";

const STATES = {
  downloading: "Downloading",
  loading: "Loading",
  loaded: "Loaded",
  unloaded: "Not loaded",
  failed: "Failed",
};

export class ModelRow {
  #title = h("div");
  #button = h("button", { onclick: () => this.#act() });
  #problem = h("div.problem");
  #model;
  #refusal;
  #acting = false;

  node = h("li", this.#title, this.#button, this.#problem);

  /** `model` is an entry of `/models`. */
  show(model) {
    if (model.status.value !== this.#model?.status.value) this.#refusal = null;
    this.#model = model;
    patch(this.#title, h("h3", model.id), h("p.detail", state(model.status), facts(model)));
    this.#button.textContent = this.#verb;
    this.#button.ariaLabel = `${this.#verb} ${model.id}`;
    this.#button.ariaDisabled = this.#isBusy; // `disabled` would drop the focus.
    const problem = this.#refusal ?? model.status.error;
    patch(this.#problem, problem && failure(problem));
  }

  get #verb() {
    return this.#model.status.value === "loaded" ? "Unload" : "Load";
  }

  get #isBusy() {
    return this.#acting || isOnItsWay(this.#model);
  }

  async #act() {
    if (this.#isBusy) return;
    this.#acting = true;
    this.#refusal = null;
    this.show(this.#model);
    const body = { model: this.#model.id };
    try {
      await call(`models/${this.#verb.toLowerCase()}`, { body, admin: true });
    } catch (error) {
      this.#refusal = error.message;
    }
    this.#acting = false;
  }
}

function state({ value, failed, progress }) {
  const name = failed ? "failed" : value;
  return h(`span.state.${name}`, STATES[name], progress?.value && ` ${percent(progress.value)}`);
}

function facts({ capabilities = [], meta, expires_at: expiry }) {
  const abilities = capabilities.includes("chat")
    ? capabilities.filter((each) => each !== "complete")
    : capabilities;
  const all = [abilities.join(", "), meta && bytes(meta.size), expiry && `until ${clock(expiry)}`];
  return all.filter(Boolean).join(" · ");
}
