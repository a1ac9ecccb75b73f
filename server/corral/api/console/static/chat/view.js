// The chat: which conversation is open, and what is sent when.

import "./dictation.js";
import { stream } from "../api.js";
import { byId, ignoreSecondClicks, submitOnEnter } from "../dom.js";
import { hasAttachments, takeAttachments } from "./attachments.js";
import { Conversation } from "./conversation.js";
import { followTheEnd } from "./follow.js";
import { kept, load } from "./kept/store.js";
import { showList } from "./list.js";
import { canSee, preferModel } from "./menus.js";
import { tell } from "./notice.js";
import { closeCoveringPanes } from "./panes.js";
import { stopReading } from "./reading.js";
import { PATH, addChunk, blankReply, isBlank, isLeftOut, requestBody } from "./request.js";
import { chosenRequest, readsAloud, settingsAreValid } from "./settings.js";
import { Transcript } from "./transcript.js";

// A longer reply is written less often, so that writing it takes the same share of the time.
const SAVE_MS = 1000;
const SAVED_CHARACTERS_A_MS = 20;
const REFUSALS = [400, 413];

const composer = byId("composer");
const field = composer.elements.message;
const view = composer.closest("[data-view]");
const followAgain = followTheEnd(byId("scroller"), byId("transcript"));
const transcript = new Transcript({ say, answer, choose });

/** By conversation id, `{ conversation, reply, controller }`. It goes on while another is open. */
const running = new Map();
let open = new Conversation();
let opening;

addEventListener("hashchange", follow);
follow();
submitOnEnter(field, (event) => !event.shiftKey);
ignoreSecondClicks(byId("send"));

composer.onsubmit = async (event) => {
  event.preventDefault();
  if (running.has(open.id)) return event.submitter && stop();
  await opening;
  if (!((await hasAttachments()) || field.value.trim()) || !maySend()) return;
  const fields = { role: "user", content: field.value, files: open.filed(takeAttachments()) };
  field.value = "";
  keepDraft();
  say(open.path.at(-1)?.id ?? null, fields);
};

addEventListener("keydown", ({ key, isComposing }) => {
  if (key !== "Escape" || isComposing || view.hidden || document.querySelector(":modal")) return;
  stop();
  stopReading();
});

byId("new-chat").onclick = () => {
  location.hash = "chat";
  closeCoveringPanes();
  field.focus();
};

field.oninput = keepDraft;

kept.addEventListener("change", async ({ detail: { id, isForeign, isRemoval } }) => {
  if (isRemoval) running.get(id)?.controller.abort();
  if (id !== open.id) return;
  if (isRemoval) return leave();
  const stored = isForeign && (await load(id));
  if (!stored || id !== open.id) return;
  open.merge(stored, running.get(id)?.reply);
  draw();
});

function draftName() {
  return `corral-draft-${open.isEmpty ? "new" : open.id}`;
}

function keepDraft() {
  sessionStorage.removeItem(draftName());
  try {
    if (field.value) sessionStorage.setItem(draftName(), field.value);
  } catch {
    tell("This draft is too long to outlast a reload.");
  }
}

/** Opens the conversation that the address names. */
function follow() {
  const [name, id] = location.hash.slice(1).split("/");
  if ((name || "chat") !== "chat") return;
  const run = running.get(id);
  if (id === open.id) return;
  if (run || !id) return show(run?.conversation ?? new Conversation());
  opening = load(id).then((stored) => {
    if (location.hash !== `#chat/${id}`) return;
    if (stored) return show(new Conversation(stored));
    leave();
    tell("That conversation is not in this browser.");
  });
}

function leave() {
  if (view.hidden) show(new Conversation());
  else location.replace("#chat");
}

function show(conversation) {
  if (!open.isEmpty) tell("");
  open = conversation;
  stopReading();
  field.value = sessionStorage.getItem(draftName()) ?? "";
  preferModel(open.path.findLast((message) => message.request)?.request.model);
  followAgain();
  draw();
}

function draw() {
  const reply = running.get(open.id)?.reply;
  transcript.draw(open, reply);
  byId("send").textContent = reply ? "Stop" : "Send";
  showList(open.id);
}

function stop() {
  running.get(open.id)?.controller.abort();
}

function maySend() {
  return !running.has(open.id) && settingsAreValid();
}

function choose(message) {
  stopReading();
  open.choose(message);
  draw();
}

function say(parent, fields) {
  if (!maySend()) return;
  const message = open.add(parent, fields);
  open.keep(message);
  location.replace(`#chat/${open.id}`);
  answer(message.id);
}

/** Asks for a reply to the message whose id is `parent`. A retry names the reply that is shown. */
async function answer(parent, earlier) {
  if (!maySend()) return;
  const [conversation, controller] = [open, new AbortController()];
  const [path, leaf] = [conversation.upTo(parent), conversation.path.at(-1)];
  conversation.keepAgainIfLost();
  const reply = conversation.add(parent, blankReply(chosenRequest(path.at(-1).role)));
  running.set(conversation.id, { conversation, reply, controller });
  tell("");
  stopReading();
  closeCoveringPanes();
  followAgain();
  draw();
  field.focus();

  await receive(conversation, path, reply, controller.signal);
  running.delete(conversation.id);
  explainPictures(reply, path);
  if (earlier && !isBlank(earlier) && isBlank(reply)) {
    conversation.withdraw(reply, leaf);
    if (reply.ending !== "stopped") tell(reply.error ?? "The new reply was empty.");
  } else conversation.keep(reply);
  draw();
  if (readsAloud() && reply.ending === "stop") transcript.readAloud(reply);
}

async function receive(conversation, path, reply, signal) {
  const body = requestBody(reply.request, path, conversation);
  let ending;
  try {
    for await (const chunk of stream(PATH, { body, signal })) {
      ending = addChunk(reply, chunk) ?? ending;
      if (isBlank(reply)) continue;
      const length = reply.content.length + reply.reasoning.length;
      conversation.keep(reply, SAVE_MS + length / SAVED_CHARACTERS_A_MS);
      transcript.grew(reply);
    }
    reply.ending = ending ?? "stop";
  } catch (error) {
    // A refusal that comes after a slow load is an event in the stream, and has no status.
    const isRefusal = error.status
      ? REFUSALS.includes(error.status)
      : error.param && isBlank(reply);
    if (signal.aborted) reply.ending = "stopped";
    else Object.assign(reply, { ending: isRefusal ? "refused" : "failed", error: error.message });
  }
}

/** The server leaves out the earlier pictures that a model cannot see, and names them by index. */
function explainPictures(reply, path) {
  const { model } = reply.request;
  const hasPicture = ({ files }, at) => files?.some((file) => file.picture) && !isLeftOut(path, at);
  if (isBlank(reply) || canSee(model) || !path.some(hasPicture)) return;
  const others = reply.warnings.filter((warning) => !warning.startsWith("messages["));
  reply.warnings = [`${model} cannot see, so the earlier pictures were left out.`, ...others];
}
