// Dictation: the browser records, the server transcribes, and the words go into the draft.

import { call } from "../api.js";
import { byId, h, ignoreSecondClicks } from "../dom.js";
import { modelFor } from "./menus.js";
import { tell } from "./notice.js";
import { stopReading } from "./reading.js";

const MOST_MINUTES = 30;
const CAUSES = {
  NotAllowedError: "The browser does not let this page use the microphone.",
  NotFoundError: "The browser finds no microphone.",
  NotReadableError: "The microphone is in use, or cannot be read.",
};
const LABELS = {
  idle: "Dictate",
  starting: "Waiting for the microphone",
  recording: "Finish dictating",
  transcribing: "Transcribing",
};

const button = byId("dictate");
const status = byId("dictation-status");
const field = byId("composer").elements.message;
let recorder;

ignoreSecondClicks(button);
button.onclick = () => {
  if (button.dataset.state === "idle") dictate();
  else if (button.dataset.state === "recording") recorder.stop();
};
// A microphone must not stay on where its button cannot be seen.
addEventListener("hashchange", () => location.hash.startsWith("#chat") || recorder?.stop());

function enter(state, text = "") {
  button.dataset.state = state;
  button.ariaLabel = button.title = LABELS[state];
  status.textContent = text;
}

async function dictate() {
  if (!navigator.mediaDevices)
    return tell("Browsers offer the microphone only on HTTPS or localhost.");
  tell("");
  stopReading();
  enter("starting");
  try {
    await transcribe(await record(await navigator.mediaDevices.getUserMedia({ audio: true })));
  } catch (error) {
    enter("idle");
    tell(CAUSES[error.name] ?? `The browser cannot record. ${error.message}`);
  }
}

async function record(microphone) {
  const [pieces, began] = [[], performance.now()];
  const tick = () => {
    const seconds = Math.round((performance.now() - began) / 1000);
    enter(
      "recording",
      `Listening ${Math.floor(seconds / 60)}:${`${seconds % 60}`.padStart(2, "0")}`,
    );
    if (seconds >= 60 * MOST_MINUTES) recorder.stop();
  };
  const timer = setInterval(tick, 1000);
  try {
    recorder = new MediaRecorder(microphone);
    recorder.ondataavailable = ({ data }) => pieces.push(data);
    recorder.start();
    tick();
    await new Promise((resolve) => (recorder.onstop = resolve));
    return new Blob(pieces, { type: pieces[0]?.type });
  } finally {
    clearInterval(timer);
    for (const track of microphone.getTracks()) track.stop();
  }
}

async function transcribe(recording) {
  const body = new FormData();
  body.set("model", modelFor("transcribe"));
  body.set("file", recording, `dictation.${/\/(\w+)/.exec(recording.type)?.[1] ?? "webm"}`);
  tell("");
  enter("transcribing", "Transcribing…");
  try {
    const words = (await call("v1/audio/transcriptions", { body })).text.trim();
    if (words) insert(words);
    else tell("No words were heard.");
  } catch (error) {
    // The recording is held, so that nobody has to say it all again.
    tell(error.message, h("button", { onclick: () => transcribe(recording) }, "Try again"));
  }
  enter("idle");
}

function insert(words) {
  const { value, selectionStart: start, selectionEnd: end } = field;
  const gap = (neighbour) => (/\S/.test(neighbour ?? "") ? " " : "");
  field.setRangeText(gap(value[start - 1]) + words + gap(value[end]), start, end, "end");
  field.dispatchEvent(new Event("input"));
  field.focus();
}
