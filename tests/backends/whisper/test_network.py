import json
from functools import cache

import numpy as np
import pytest

from corral.backends.whisper.network import Network
from corral.config.sources import parse_source
from corral.engine.transcribe.spectrogram import Spectrogram
from corral.engine.transcribe.vocabulary import log_sum_exp
from corral.errors import ModelError
from corral.modelinfo.header import Header, read_header
from corral.modelinfo.whisper import read_config
from corral.store.fetch import fetch
from tests.backends.whisper.make_reference import REFERENCE, TOKENS, sound
from tests.sounds import WHISPER
from tests.support import HOME

pytestmark = pytest.mark.thorough


@cache
def network(tag):
    header = read_header(fetch(parse_source(WHISPER + tag, HOME), HOME))
    return Network(header, read_config(header), slots=3, threads=1)


@pytest.mark.parametrize(("tag", "tolerance"), [(":F16", 0.005), ("", 0.5)])
def test_it_predicts_what_transformers_does(tag, tolerance):
    whisper, reference = network(tag), json.loads(REFERENCE.read_text())
    whisper.encode(0, Spectrogram(80).of(sound()))
    predictions = [whisper.start(0, TOKENS[:count]) for count in (1, 2, 3)]
    predictions += [whisper.extend([TOKENS[at]], [at])[0] for at in range(3, len(TOKENS))]
    logprobs = [
        logits[tokens] - log_sum_exp(logits)
        for (logits, _), tokens in zip(predictions, reference["tokens"], strict=True)
    ]
    assert np.abs(np.array(logprobs) - reference["logprobs"]).mean() < tolerance


def test_neither_its_batch_nor_its_slot_changes_a_prediction():
    whisper = network("")
    whisper.encode(0, Spectrogram(80).of(sound()))
    whisper.start(0, TOKENS[:4])
    (alone,) = whisper.extend([TOKENS[4]], [4])
    whisper.move(0, 2)
    whisper.move(0, 1)
    whisper.encode(0, Spectrogram(80).of(sound()[::-1]))
    whisper.start(0, TOKENS[:2])
    whisper.start(1, TOKENS * 30)
    *others, batched = whisper.extend([7, 8, TOKENS[4]], [2, 240, 4])
    assert np.array_equal(alone.logits, batched.logits)
    assert not any(np.allclose(alone.logits, other.logits) for other in others)


def test_a_weight_type_that_it_cannot_run_is_refused(tmp_path):
    with pytest.raises(ModelError, match="Choose one of: F32, F16, BF16, Q8_0"):
        fetch(parse_source(f"{WHISPER}:Q4_0", tmp_path), tmp_path)


def test_another_programs_whisper_file_is_refused():
    with pytest.raises(ModelError, match="made for another program"):
        read_config(Header({"general.architecture": "whisper"}, {}))
