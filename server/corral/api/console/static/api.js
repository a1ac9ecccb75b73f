// Requests to the server. A failure is an Error with the server's words, `code`, `param` and
// `status`. Its `code` is "unreachable" if no answer came, and `declined` marks a key not given.

import { askForKey, storedKey } from "./keys.js";

const POLL_TIMEOUT_MS = 10_000;
const KEY_CODES = { 401: "invalid_api_key", 403: "admin_key_required" };

/** A GET, or with `body` a POST. `admin` marks a route that may want the admin key. */
export const call = async (path, options) => (await request(path, options)).json();

/** A GET that the server answers at once, so that silence means that it has hung. */
export const poll = (path, options) => call(path, { ...options, timeout: POLL_TIMEOUT_MS });

/** The JSON events of a streamed reply, which must end in [DONE]. */
export async function* stream(path, options) {
  for await (const event of pieces(await request(path, options), "\n\n")) {
    if (event === "data: [DONE]") return;
    if (event.startsWith("data: ")) yield unlessError(JSON.parse(event.slice("data: ".length)));
  }
  throw new Error("The connection closed before the reply ended.");
}

/** The objects of a reply that has one on each line, as Ollama's do. */
export async function* lines(path, options) {
  for await (const line of pieces(await request(path, options), "\n")) {
    yield unlessError(JSON.parse(line));
  }
}

/** The Response, once it is a success. `body` is a FormData, or is sent as JSON. */
export async function request(path, { admin = false, ...options } = {}) {
  for (;;) {
    const kind = admin && storedKey("admin") ? "admin" : "api";
    const key = storedKey(kind);
    const response = await send(path, key, options);
    if (response.ok) return response;
    const refusal = await refusalOf(response);
    const wanted = { invalid_api_key: kind, admin_key_required: "admin" }[refusal.code];
    if (!wanted) throw refusal;
    const replacedMeanwhile = storedKey(kind) && storedKey(kind) !== key;
    if (!replacedMeanwhile && !(await askForKey(wanted))) {
      throw Object.assign(refusal, { declined: wanted });
    }
  }
}

async function send(path, key, { body, method = body ? "POST" : "GET", signal, timeout }) {
  const isForm = body instanceof FormData;
  const headers = isForm ? {} : { "content-type": "application/json" };
  // A header is bytes, and the server reads the key as UTF-8.
  if (key)
    headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  const signals = [signal, timeout && AbortSignal.timeout(timeout)].filter(Boolean);
  const sent = { method, headers, body: isForm ? body : JSON.stringify(body) };
  try {
    return await fetch(path, { ...sent, signal: AbortSignal.any(signals) });
  } catch (cause) {
    const symptom = cause.name === "TimeoutError" ? "is not answering" : "cannot be reached";
    throw Object.assign(new Error(`The server ${symptom}.`, { cause }), { code: "unreachable" });
  }
}

/** The pieces of a body that `separator` ends. A broken connection just ends them. */
async function* pieces(response, separator) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  try {
    let rest = "";
    for (let read; (read = await reader.read().catch(() => ({}))).value !== undefined;) {
      const whole = (rest + read.value).split(separator);
      rest = whole.pop();
      yield* whole;
    }
  } finally {
    reader.cancel().catch(() => {}); // It is refused if the connection has broken.
  }
}

function unlessError(data) {
  if (data.error) throw errorOf(data.error);
  return data;
}

async function refusalOf(response) {
  const { status } = response;
  const body = await response.json().catch(() => null); // A proxy's error page is not JSON.
  return errorOf(body?.error ?? { message: `The server answered with status ${status}.` }, status);
}

/** Ollama's routes give an error as bare words, so there the status must tell of a key. */
function errorOf(error, status) {
  const { message, code, param } =
    typeof error === "string" ? { message: error, code: KEY_CODES[status] } : error;
  return Object.assign(new Error(message), { code, param, status });
}
