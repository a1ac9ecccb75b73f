// Buttons that ask the server for a change, and lists whose rows outlast each look at the server.

import { failure, h, patch } from "./dom.js";

/** One change at a time, with the reason if it is refused. `onChange` redraws its row. */
export class Action {
  isBusy = false;
  node = h("div.problem");
  #onChange;
  #refusal;

  constructor(onChange) {
    this.#onChange = onChange;
  }

  async run(work) {
    if (this.isBusy) return;
    this.isBusy = true;
    this.forget();
    this.#onChange();
    try {
      await work();
    } catch (error) {
      if (!error.declined) this.#refusal = error;
    }
    this.isBusy = false;
    this.#onChange();
  }

  forget() {
    this.#refusal = null;
  }

  /** The server has answered, so a refusal for want of a connection no longer holds. */
  reconnected() {
    if (this.#refusal?.code === "unreachable") this.forget();
  }

  /** `standing` is a problem that the server itself reports of the row. */
  draw(standing) {
    const problems = new Set([standing, this.#refusal?.message].filter(Boolean));
    patch(this.node, [...problems].map(failure));
  }
}

/** A row lasts as long as its entry's `id` does, so that its buttons keep the focus. */
export class Rows {
  #parent;
  #make;
  #rows = new Map();

  /** `make()` gives an object with a `node` and a method `show(entry)`. */
  constructor(parent, make) {
    this.#parent = parent;
    this.#make = make;
  }

  show(entries) {
    const former = this.#rows;
    this.#rows = new Map(entries.map(({ id }) => [id, former.get(id) ?? this.#make()]));
    for (const [id, row] of former) if (!this.#rows.has(id)) row.node.remove();
    entries.forEach((entry, at) => {
      const row = this.#rows.get(entry.id);
      const present = this.#parent.children[at] ?? null;
      if (present !== row.node) this.#parent.insertBefore(row.node, present);
      row.show(entry);
    });
  }
}
