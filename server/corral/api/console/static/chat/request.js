// From a conversation's messages to a request, and from the reply's chunks to a message.

export const PATH = "v1/chat/completions";

export const isBlank = (reply) => !(reply.content || reply.reasoning || reply.calls.length);

/** A message that the server refused would fail every later request too, so it is left out. */
export const isLeftOut = (path, at) => path[at + 1]?.ending === "refused";

/** `request` is what the settings gave, and `path` the messages that the reply follows. */
export function requestBody({ system, ...request }, path, conversation) {
  const sent = path.filter((_, at) => !isLeftOut(path, at));
  const messages = sent.flatMap((message) => asSent(message, conversation));
  if (system) messages.unshift({ role: "system", content: system });
  return { ...request, messages, stream: true };
}

function asSent(message, conversation) {
  const { role, content } = message;
  if (role === "user") return { role, content: userContent(message, conversation) };
  if (role === "tool") {
    return message.results.map(({ id, content }) => ({ role, tool_call_id: id, content }));
  }
  const calls = wholeCalls(message).map(({ id, type, name, text }) => ({
    id,
    type,
    [type]: { name, [type === "custom" ? "input" : "arguments"]: text },
  }));
  if (!(content || message.reasoning || calls.length)) return [];
  const reasoning = message.reasoning && { reasoning_content: message.reasoning };
  return { role, content, ...reasoning, ...(calls.length && { tool_calls: calls }) };
}

/** Pictures go before the text, where most models were trained to find them. */
function userContent(message, conversation) {
  const text = promptText(message);
  const pictures = message.files
    .filter((file) => file.picture)
    .map((file) => ({
      type: "image_url",
      image_url: { url: conversation.pictureUrl(file.picture) },
    }));
  return pictures.length ? [...pictures, ...(text ? [{ type: "text", text }] : [])] : text;
}

export function promptText({ content, files }) {
  const texts = files
    .filter((file) => file.text)
    .map(({ name, text }) => `${name}\n${fenced(text)}`);
  return [...texts, content].filter(Boolean).join("\n\n");
}

/** The fence is longer than any inside, so the text cannot end it. */
export function fenced(text) {
  const longest = (text.match(/`+/g) ?? []).reduce((most, run) => Math.max(most, run.length), 2);
  const fence = "`".repeat(longest + 1);
  return `${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
}

/** The last call of a reply that was broken off may be cut short, and then is not sent back. */
export function wholeCalls({ calls, ending }) {
  const last = calls.at(-1);
  const isWhole = !last || ending === "tool_calls" || (last.type !== "custom" && isJson(last.text));
  return isWhole ? calls : calls.slice(0, -1);
}

function isJson(text) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

export function blankReply(request) {
  return { role: "assistant", content: "", reasoning: "", calls: [], warnings: [], request };
}

/** Adds a chunk to the reply. Gives the reply's `ending`, if the chunk has one. */
export function addChunk(reply, { choices: [choice], timings, warnings }) {
  const { content, reasoning_content: reasoning, tool_calls: calls = [] } = choice.delta;
  reply.content += content ?? "";
  reply.reasoning += reasoning ?? "";
  for (const { index, id, type, ...call } of calls) {
    const detail = call.function ?? call.custom;
    if (id) reply.calls[index] = { id, type, name: detail.name, text: "" };
    reply.calls[index].text += detail.arguments ?? detail.input;
  }
  if (timings) reply.timings = timings;
  if (warnings) reply.warnings = warnings;
  return choice.context_full ? "context_full" : choice.finish_reason;
}
