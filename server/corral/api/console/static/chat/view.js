// The conversation: what is sent, and when.

import { stream } from "../api.js";
import { curlButton } from "../curl.js";
import { byId, h, submitOnEnter } from "../dom.js";
import { offerModels } from "../models.js";
import { followTheEnd } from "./follow.js";
import { bubble, resultsForm, userMessage } from "./messages.js";
import { hasPictures, takePictures } from "./pictures.js";
import { Reply } from "./reply.js";
import { requestBody, settingsAreValid } from "./settings.js";

const PATH = "v1/chat/completions";
const composer = byId("composer");
const field = composer.elements.message;
const transcript = byId("transcript");
const followAgain = followTheEnd(byId("scroller"), transcript);

/** Each is `{ asked, reply, node }`: the messages that were added, and the answer to them. */
const exchanges = [];
/** The AbortController of the reply that is on its way. */
let running = null;

offerModels(byId("chat-model"), "chat");
submitOnEnter(field, (event) => !event.shiftKey);

composer.onsubmit = (event) => {
  event.preventDefault();
  if (running) return event.submitter && running.abort();
  if (!(field.value.trim() || hasPictures()) || !settingsAreValid()) return;
  ask([userMessage(field.value, takePictures())]);
  field.value = "";
};

composer.parentNode.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
};

byId("new-chat").onclick = () => {
  running?.abort();
  exchanges.length = 0;
  transcript.replaceChildren();
  field.focus();
};

async function ask(asked) {
  // An exchange that got no reply is left out, or one refused picture would fail all that follows.
  const answered = exchanges.filter(({ reply }) => !reply.isEmpty);
  const earlier = answered.flatMap((each) => [...each.asked, each.reply.message]);
  const body = requestBody([...earlier, ...asked]);
  const reply = new Reply(body);
  const node = h("div.exchange", asked.map(bubble), reply.node);
  exchanges.push({ asked, reply, node });
  transcript.append(node);
  followAgain();
  field.focus();

  const outcome = await receive(body, reply);
  reply.end(outcome, [
    curlButton(PATH, body),
    h("button.quiet.retry", { onclick: retry }, "Retry"),
  ]);
  const calls = reply.message.tool_calls;
  if (calls) node.append(resultsForm(calls, (results) => settingsAreValid() && ask(results)));
}

async function receive(body, reply) {
  running = new AbortController();
  byId("send").textContent = "Stop";
  try {
    for await (const chunk of stream(PATH, { body, signal: running.signal })) reply.add(chunk);
    return {};
  } catch (error) {
    return running.signal.aborted ? { stopped: true } : { error };
  } finally {
    running = null;
    byId("send").textContent = "Send";
  }
}

/** Asks the last question again, with the settings as they are now. */
function retry() {
  if (!settingsAreValid()) return;
  const { asked, node } = exchanges.pop();
  node.remove();
  ask(asked);
}
