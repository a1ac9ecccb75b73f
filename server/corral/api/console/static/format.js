// Numbers as people read them.

const formatter = (options) => new Intl.NumberFormat("en", options).format;

export const count = formatter({ maximumFractionDigits: 0 });
export const percent = formatter({ style: "percent" });
const rough = formatter({ maximumSignificantDigits: 3 });

export const rate = (value) => (value < 100 ? rough(value) : count(value));

export function duration(ms) {
  if (ms < 1000) return `${count(ms)} ms`;
  return ms < 600_000 ? `${rough(ms / 1000)} s` : `${count(ms / 60_000)} min`;
}

export const bytes = (size) =>
  size < 2 ** 30 ? `${rate(size / 2 ** 20)}\u00a0MiB` : `${rate(size / 2 ** 30)}\u00a0GiB`;

export const parameters = formatter({ notation: "compact", maximumSignificantDigits: 3 });

export const cosine = formatter({
  minimumFractionDigits: 2,
  maximumFractionDigits: 2,
  signDisplay: "negative",
});

/** A score from 0 to 1. Poor ones differ by orders of magnitude, which must show. */
export const score = formatter({
  minimumSignificantDigits: 2,
  maximumSignificantDigits: 2,
  minimumFractionDigits: 4,
  maximumFractionDigits: 4,
  roundingPriority: "morePrecision",
});

/** The time of day, with the date unless that is today. */
export function moment(unixSeconds) {
  const date = new Date(1000 * unixSeconds);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], { dateStyle: isToday ? undefined : "medium", timeStyle: "short" });
}

export const plural = (amount, noun) => (amount === 1 ? noun : `${noun}s`);

export const counted = (amount, noun) => `${count(amount)} ${plural(amount, noun)}`;
