// From the server's running totals to what happened between two looks at them.

export const WINDOW_MS = 60_000;

const NOTHING = {
  generated_tokens: 0,
  prompt_tokens: 0,
  cached_tokens: 0,
  first_tokens: 0,
  first_token_seconds: 0,
};

const byCounter = (value) => Object.fromEntries(Object.keys(NOTHING).map((n) => [n, value(n)]));

export const sum = (all) => byCounter((name) => all.reduce((so, each) => so + each[name], 0));

/** A model that is new, or whose totals fell because it was loaded again, began from nothing. */
function growth(totals, before = NOTHING) {
  const restarted = Object.keys(NOTHING).some((name) => totals[name] < before[name]);
  return byCounter((name) => totals[name] - (restarted ? 0 : before[name]));
}

export class History {
  /** Each has the counters' growth over all models, between the times `from` and `to`. */
  intervals = [];
  #last;

  /** Nobody was looking, so the next look begins afresh and the plots show a gap. */
  interrupt() {
    this.#last = null;
  }

  add(models, now) {
    if (this.#last) {
      const before = this.#last.models;
      // A silent worker's totals were of an unknown age, so their growth belongs to no interval.
      const known = models.filter(({ model }) => !before.get(model)?.silent_seconds);
      const grown = known.map(({ model, totals }) => growth(totals, before.get(model)?.totals));
      this.intervals.push({ from: this.#last.time, to: now, ...sum(grown) });
    }
    this.#last = { time: now, models: new Map(models.map((each) => [each.model, each])) };
    this.intervals = this.intervals.filter(({ from }) => from > now - WINDOW_MS);
  }
}
