// Reading a reply aloud. The sound is played as it arrives.

import { request } from "../api.js";
import { h } from "../dom.js";
import { modelFor } from "./menus.js";
import { tell } from "./notice.js";

const SAMPLE_RATE = 24_000;
const LEAD_SECONDS = 0.1;
/** The next passage is asked for when only this much of the sound is left to play. */
const AHEAD_SECONDS = 10;
// A passage ends at a sentence if it can, and otherwise between words.
const PASSAGES = /[^]{1,1000}$|[^]{0,999}(?:[.!?](?=\s)|[\n。])|[^]{0,999}\s|[^]{1000}/gu;

let reading = null;

export function stopReading() {
  reading?.abort();
}

/** `words` is the reply's `Markdown`. */
export function readButton(words) {
  const button = h("button.quiet.read", "Read aloud");
  let own;
  button.onclick = async () => {
    stopReading();
    if (own) return;
    const { signal } = (reading = own = new AbortController());
    button.textContent = "Stop reading";
    await read(words, signal).catch((error) => signal.aborted || tell(error.message));
    button.textContent = "Read aloud";
    own = null;
  };
  return button;
}

async function read(words, signal) {
  const player = new Player();
  try {
    const passages = (await words.spoken()).match(PASSAGES)?.filter((each) => each.trim()) ?? [];
    if (!passages.length) throw new Error("This reply has only code, which is not read aloud.");
    for (const input of passages) {
      await player.untilLeft(AHEAD_SECONDS, signal);
      const body = { model: modelFor("speak"), input, response_format: "pcm" };
      const sound = (await request("v1/audio/speech", { body, signal })).body.getReader();
      for (let piece; (piece = (await sound.read()).value);) player.add(piece);
    }
    await player.untilLeft(0, signal);
  } finally {
    player.close();
  }
}

/** Plays 16-bit samples back to back. */
class Player {
  #context = new AudioContext({ sampleRate: SAMPLE_RATE });
  #end = 0;
  /** A piece may end in the middle of a sample. */
  #odd = [];

  add(piece) {
    const bytes = new Uint8Array(this.#odd.length + piece.length);
    bytes.set(this.#odd);
    bytes.set(piece, this.#odd.length);
    const samples = new Int16Array(bytes.buffer, 0, bytes.length >> 1);
    this.#odd = bytes.slice(samples.byteLength);
    if (!samples.length) return;
    const buffer = this.#context.createBuffer(1, samples.length, SAMPLE_RATE);
    buffer.copyToChannel(
      Float32Array.from(samples, (sample) => sample / 2 ** 15),
      0,
    );
    const source = new AudioBufferSourceNode(this.#context, { buffer });
    source.connect(this.#context.destination);
    if (this.#end <= this.#context.currentTime)
      this.#end = this.#context.currentTime + LEAD_SECONDS;
    source.start(this.#end);
    this.#end += buffer.duration;
  }

  async untilLeft(seconds, signal) {
    while (this.#end - this.#context.currentTime > seconds) {
      signal.throwIfAborted();
      await new Promise((resolve) => setTimeout(resolve, 1000 * LEAD_SECONDS));
    }
  }

  close() {
    this.#context.close();
  }
}
