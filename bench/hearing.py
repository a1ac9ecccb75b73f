"""`python bench/hearing.py FOLDER`: the word error rate of what `bench.speech` left there.

It needs torch, transformers, soundfile and soxr, so run it in an environment of its own.
"""

import re
import sys
from pathlib import Path

import soundfile
import soxr
from transformers import WhisperForConditionalGeneration, WhisperProcessor

MODEL = "openai/whisper-tiny"
RATE = 16_000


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


def main(folder):
    processor = WhisperProcessor.from_pretrained(MODEL)
    model = WhisperForConditionalGeneration.from_pretrained(MODEL)
    errors = total = 0
    for path in sorted(folder.glob("*.mp3")):
        audio = soxr.resample(*soundfile.read(path), RATE)
        features = processor(audio, sampling_rate=RATE, return_tensors="pt").input_features
        tokens = model.generate(features, language="en", task="transcribe")
        heard = processor.batch_decode(tokens, skip_special_tokens=True)[0]
        said = path.with_suffix(".txt").read_text()
        if wrong := edits(words(said), words(heard)):
            print(f"{said} -> {heard.strip()}")
        errors, total = errors + wrong, total + len(words(said))
    print(f"{errors} errors in {total} words: {errors / total:.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
