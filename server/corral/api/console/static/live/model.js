// A model's row. It lasts from one look to the next, so that its button keeps the focus.

import { call } from "../api.js";
import { failure, h, patch } from "../dom.js";
import { bytes, percent } from "../format.js";

const STATES = { loaded: "Loaded", loading: "Loading", unloaded: "Not loaded", failed: "Failed" };

export class ModelRow {
  #title = h("div");
  #button = h("button", { onclick: () => this.#act() });
  #problem = h("div.problem");
  #model;
  #refusal;

  node = h("li", this.#title, this.#button, this.#problem);

  show(model) {
    if (model.state !== this.#model?.state) this.#refusal = null;
    this.#model = model;
    const { name, state, progress, error } = model;
    const label = STATES[state] + (progress ? ` ${percent(progress)}` : "");
    patch(this.#title, h("h3", name), h("p.detail", h(`span.state.${state}`, label), facts(model)));
    if (this.#button.textContent !== this.#verb) this.#button.textContent = this.#verb;
    this.#button.ariaLabel = `${this.#verb} ${name}`;
    const problem = this.#refusal ?? (error && new Error(error));
    patch(this.#problem, problem && failure(problem));
  }

  get #verb() {
    return ["loaded", "loading"].includes(this.#model.state) ? "Unload" : "Load";
  }

  async #act() {
    if (this.#button.ariaDisabled) return;
    this.#button.ariaDisabled = true; // `disabled` would drop the focus.
    this.#refusal = null;
    const body = { model: this.#model.name };
    try {
      await call(`models/${this.#verb.toLowerCase()}`, { body, admin: true });
    } catch (error) {
      this.#refusal = error;
    }
    this.#button.ariaDisabled = null;
  }
}

const facts = ({ abilities = [], size }) =>
  [abilities.filter((each) => each !== "complete").join(", "), size && bytes(size)]
    .filter(Boolean)
    .join(" · ");
