"""`python -m bench.speech FOLDER`: time a voice, and leave its speech there for `bench.hearing`."""

import argparse
import asyncio
import statistics
import time
from pathlib import Path

from bench.servers import corral_command, running

SENTENCES = (
    "The weather will be cold and clear tomorrow morning.",
    "Please close the window before you leave the room.",
    "My sister bought a small house near the river.",
    "We missed the last train, so we had to walk home.",
    "Can you tell me where the nearest library is?",
    "The children played in the garden until it was dark.",
    "He forgot his umbrella and came back completely wet.",
    "Your order has been shipped and should arrive on Friday.",
    "A good night of sleep makes it easier to think clearly.",
    "She opened the letter slowly, read it twice, and began to smile.",
    "The museum is closed for repairs until the end of the summer.",
    "Turn left at the second light and follow the road to the bridge.",
    "Nobody knew why the old clock had stopped in the middle of the night.",
    "Fresh bread and hot soup were waiting on the kitchen table.",
    "The doctor said that he should rest and drink plenty of water.",
    "I would like to book a table for this evening, if that is possible.",
    "Although the journey was long and the roads were bad, everyone arrived in a cheerful mood.",
    "Scientists have found a new kind of fish in the deepest part of the ocean.",
    "Thank you for calling, and have a wonderful day.",
    "The company plans to open several new offices in the north of the country next year.",
)
_BYTES_PER_SECOND = 48_000


async def _speak(session, text, **options):
    """The audio, and the seconds until its first and last bytes."""
    start = time.perf_counter()
    async with session.post("/v1/audio/speech", json={"input": text, **options}) as response:
        audio = await response.content.readany()
        first = time.perf_counter() - start
        audio += await response.read()
    return audio, first, time.perf_counter() - start


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--voice", default="rhasspy/piper-voices:en_US-ljspeech-medium")
    parser.add_argument("--speed", type=float, default=1.0)
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    async with running(corral_command(arguments.voice)) as session:
        waits = []
        for number, sentence in enumerate(SENTENCES):
            audio, first, _ = await _speak(session, sentence, speed=arguments.speed)
            (arguments.folder / f"{number}.mp3").write_bytes(audio)
            (arguments.folder / f"{number}.txt").write_text(sentence)
            waits.append(first * 1e3)
        print(f"first audio: median {statistics.median(waits):.0f} ms, most {max(waits):.0f} ms")
        text = " ".join(SENTENCES)
        audio, first, total = await _speak(session, text, response_format="pcm")
        seconds = len(audio) / _BYTES_PER_SECOND
        print(
            f"{len(text)} characters: first audio in {first * 1e3:.0f} ms, {seconds:.0f} s of "
            f"speech in {total:.1f} s, {seconds / total:.1f}x real time"
        )


if __name__ == "__main__":
    asyncio.run(main())
