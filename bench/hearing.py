"""`python -m bench.hearing FOLDER...`: transcription's error rate and speed, beside its peers'.

Each folder has sentences as `bench.speech` leaves them. The peers run in this process, so use an
environment of its own, with aiohttp, av<17, faster-whisper, torch and transformers.
"""

import argparse
import asyncio
import gc
import io
import re
import statistics
import subprocess
import tempfile
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import aiohttp
import numpy as np
import torch
import transformers
from ctranslate2.converters import TransformersConverter
from faster_whisper import BatchedInferencePipeline, WhisperModel, decode_audio

from bench.servers import running

RATE = 16_000
SENTENCES_A_CLIP, AT_ONCE = 3, 8
GREEDY = {"language": "en", "beam_size": 1}


class Clip(NamedTuple):
    said: str
    samples: np.ndarray

    @classmethod
    def joined(cls, clips):
        said, samples = zip(*clips, strict=True)
        return cls(" ".join(said), np.concatenate(samples))

    def wav(self):
        with wave.open(file := io.BytesIO(), "wb") as wav:
            wav.setparams((1, 2, RATE, 0, "NONE", ""))
            wav.writeframes((self.samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
        return file.getvalue()

    def webm(self):
        command = "ffmpeg -v error -i pipe:0 -ar 48000 -c:a libopus -f webm pipe:1"
        return subprocess.check_output(command.split(), input=self.wav())


def clips_in(folder):
    paths = sorted(folder.glob("*.mp3"))
    each = [Clip(path.with_suffix(".txt").read_text(), decode_audio(str(path))) for path in paths]
    starts = range(0, len(each), SENTENCES_A_CLIP)
    return [Clip.joined(each[at : at + SENTENCES_A_CLIP]) for at in starts]


def words(text):
    return re.findall(r"[\w']+", text.lower())


def edits(said, heard):
    """The fewest words to substitute, drop and add."""
    row = list(range(len(heard) + 1))
    for count, word in enumerate(said, 1):
        above, row = row, [count]
        for at, other in enumerate(heard):
            row.append(min(above[at] + (word != other), above[at + 1] + 1, row[at] + 1))
    return row[-1]


def error_rate(clips, texts):
    pairs = [(words(clip.said), words(text)) for clip, text in zip(clips, texts, strict=True)]
    errors, total = sum(edits(*pair) for pair in pairs), sum(len(said) for said, _ in pairs)
    return f"{errors / total:.2%} ({errors} of {total} words)"


def by_transformers(name, clips):
    processor = transformers.WhisperProcessor.from_pretrained(name)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    sounds = [clip.samples for clip in clips]
    features = processor(sounds, sampling_rate=RATE, return_tensors="pt").input_features
    return [
        text
        for batch in features.split(AT_ONCE)
        for text in processor.batch_decode(
            model.generate(batch, language="en", task="transcribe"), skip_special_tokens=True
        )
    ]


async def by_corral(session, files):
    async def transcribe(file):
        form = aiohttp.FormData({"language": "en"})
        form.add_field("file", file, filename="sound")
        async with session.post("/v1/audio/transcriptions", data=form) as response:
            return (await response.json())["text"]

    return await asyncio.gather(*map(transcribe, files))


class FasterWhisper:
    """Each of its ways to use all cores. Like corral, it has int8 weights and a beam of one."""

    def __init__(self, folder, cores):
        self._whole = WhisperModel(folder, "cpu", compute_type="int8", cpu_threads=cores)
        self._split = WhisperModel(
            folder, "cpu", compute_type="int8", cpu_threads=1, num_workers=cores
        )
        self._pipeline, self._cores = BatchedInferencePipeline(self._whole), cores

    def in_turn(self, files):
        return [self._text(self._whole, file) for file in files]

    def workers(self, files):
        with ThreadPoolExecutor(self._cores) as threads:
            return list(threads.map(partial(self._text, self._split), files))

    def batched(self, files):
        """Several files are joined and their bounds given. One file is cut by its own detector."""
        sounds = [decode_audio(io.BytesIO(file)) for file in files]
        ends = np.cumsum([len(sound) for sound in sounds]) / RATE
        bounds = [{"start": a, "end": b} for a, b in zip([0, *ends], ends, strict=False)]
        segments, _ = self._pipeline.transcribe(
            np.concatenate(sounds),
            clip_timestamps=bounds if len(files) > 1 else None,
            batch_size=AT_ONCE,
            **GREEDY,
        )
        return ["".join(segment.text for segment in segments)]

    def _text(self, model, file):
        return "".join(each.text for each in model.transcribe(io.BytesIO(file), **GREEDY)[0])


async def race(title, session, files, ways, rounds):
    """The contenders take turns in each round. Returns what each of them wrote."""
    contenders = {"corral": partial(by_corral, session)}
    contenders |= {way.__name__: partial(asyncio.to_thread, way) for way in ways}
    times, texts = {name: [] for name in contenders}, {}
    for _ in range(rounds):
        for name, transcribe in contenders.items():
            began = time.perf_counter()
            texts[name] = await transcribe(files)
            times[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    ours = medians.pop("corral")
    theirs = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in medians.items())
    ratio = min(medians.values()) / ours
    print(f"{title}: {ratio:.2f}x (corral {ours:.2f} s; faster-whisper {theirs})", flush=True)
    return texts


async def compare(session, peer, clips, rounds):
    files = [clip.wav() for clip in clips]
    together = await by_corral(session, files)
    print(f"errors, corral: {error_rate(clips, together)}")
    print(f"errors, faster-whisper: {error_rate(clips, peer.workers(files))}")
    alone = [(await by_corral(session, [file]))[0] for file in files[:AT_ONCE]]
    print(f"corral writes the same alone as in a batch: {alone == together[:AT_ONCE]}")
    eight = clips[:AT_ONCE]
    seconds = statistics.mean(len(clip.samples) for clip in eight) / RATE
    for encode in (Clip.wav, Clip.webm):
        files, kind = list(map(encode, eight)), f"{seconds:.0f} s, {encode.__name__}"
        await race(f"one clip ({kind})", session, files[:1], [peer.in_turn], 2 * rounds + 1)
        await race(f"eight at once ({kind})", session, files, [peer.workers, peer.batched], rounds)
    long = Clip.joined(clips[: 2 * AT_ONCE])
    title = f"one file of {len(long.samples) / RATE:.0f} s"
    texts = await race(title, session, [long.wav()], [peer.in_turn, peer.batched], 1)
    for name, text in texts.items():
        print(f"errors in that file, {name}: {error_rate([long], text)}")


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--corral", default=".venv/bin/corral")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    clips = [clip for folder in arguments.folders for clip in clips_in(folder)]
    print(f"errors, transformers: {error_rate(clips, by_transformers(arguments.model, clips))}")
    with tempfile.TemporaryDirectory() as folder:
        copied = ["tokenizer.json", "preprocessor_config.json"]
        TransformersConverter(arguments.model, copy_files=copied).convert(folder, force=True)
        peer = FasterWhisper(folder, torch.get_num_threads())
    # faster-whisper collects garbage after each file, which torch's objects would make slow.
    gc.freeze()
    async with running([arguments.corral, "serve", arguments.model]) as session:
        await compare(session, peer, clips, arguments.rounds)


if __name__ == "__main__":
    asyncio.run(main())
