// Requests to the server. A failure is an Error with the server's own words and `code`.

import { askForKey, storedKey } from "./keys.js";

/** A GET, or with `body` a POST. `admin` marks a route that may want the admin key. */
export const call = async (path, options) => (await request(path, options)).json();

/** The JSON events of a streamed reply, which must end in [DONE]. */
export async function* stream(path, options) {
  const response = await request(path, options);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; (read = await reader.read().catch(() => ({}))).value !== undefined;) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events.filter((each) => each.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const data = JSON.parse(event.slice("data: ".length));
      if (data.error) throw new Error(data.error.message);
      yield data;
    }
  }
  throw new Error("The connection closed before the reply ended.");
}

async function request(path, { body, signal, admin = false } = {}) {
  for (;;) {
    const kind = admin && storedKey("admin") ? "admin" : "api";
    const key = storedKey(kind);
    const response = await send(path, body, key, signal);
    if (response.ok) return response;
    const refusal = await refusalOf(response);
    const wanted = { invalid_api_key: kind, admin_key_required: "admin" }[refusal.code];
    if (!wanted) throw refusal;
    const replacedMeanwhile = storedKey(kind) !== key;
    if (!replacedMeanwhile && !(await askForKey(wanted))) throw refusal;
  }
}

async function send(path, body, key, signal) {
  const headers = { "content-type": "application/json" };
  // A header is bytes, and the server reads the key as UTF-8.
  if (key)
    headers.authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  try {
    const method = body ? "POST" : "GET";
    return await fetch(path, { method, headers, signal, body: JSON.stringify(body) });
  } catch (cause) {
    throw new Error("The server cannot be reached.", { cause });
  }
}

async function refusalOf(response) {
  const body = await response.json().catch(() => null); // A proxy's error page is not JSON.
  const message = body?.error?.message ?? `The server answered with status ${response.status}.`;
  return Object.assign(new Error(message), { code: body?.error?.code });
}
