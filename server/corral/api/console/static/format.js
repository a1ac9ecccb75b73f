// Numbers as people read them.

const formatter = (options) => new Intl.NumberFormat("en", options).format;

export const count = formatter({ maximumFractionDigits: 0 });
export const percent = formatter({ style: "percent" });
const rough = formatter({ maximumSignificantDigits: 3 });

export const rate = (value) => (value < 100 ? rough(value) : count(value));

export const duration = (ms) => (ms < 1000 ? `${count(ms)} ms` : `${rough(ms / 1000)} s`);

export const bytes = (size) =>
  size < 2 ** 30 ? `${rate(size / 2 ** 20)} MiB` : `${rate(size / 2 ** 30)} GiB`;

export const clock = (unixSeconds) =>
  new Date(1000 * unixSeconds).toLocaleTimeString([], { timeStyle: "short" });

export const plural = (amount, noun) => (amount === 1 ? noun : `${noun}s`);
