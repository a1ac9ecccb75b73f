"""The engine on a network that writes what it is told to."""

from contextlib import nullcontext

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import BPE

from corral.backends.whisper.network import Prediction
from corral.engine.transcribe.spectrogram import Spectrogram
from corral.engine.transcribe.transcriber import Transcriber
from corral.engine.transcribe.vocabulary import Vocabulary
from corral.engine.transcribe.window import Window
from corral.modelinfo.whisper import WhisperConfig
from corral.protocol import Transcribe
from corral.protocol.background import background_caller
from tests.sounds import pcm, silence

END, START, NO_SPEECH, TIMES = 3, 4, 6, 8
CONFIG = WhisperConfig(
    **dict.fromkeys(("d_model", "num_mel_bins", "encoder_layers", "decoder_layers"), 1),
    encoder_attention_heads=1,
    decoder_attention_heads=1,
    max_target_positions=100,
    vocab_size=TIMES + 1501,
    decoder_start_token_id=START,
    eos_token_id=END,
    no_timestamps_token_id=TIMES - 1,
)
VOCABULARY = Vocabulary(CONFIG, Tokenizer(BPE({"a": 0, "b": 1, "c": 2}, [])))


class ScriptedNetwork:
    """Each encoding takes the next script, which is a list of attempts or a single one.

    An attempt has letters, and times in seconds.
    """

    def __init__(self, scripts, slots, no_speech):
        self.slots, self._scripts, self._no_speech = slots, iter(scripts), no_speech
        self._attempts, self._tokens, self.batches = {}, {}, []

    def encode(self, slot, _):
        script = next(self._scripts)
        self._attempts[slot] = iter([None, *(script if isinstance(script, list) else [script])])

    def start(self, slot, _):
        if (attempt := next(self._attempts[slot])) is None:
            return self._predict(NO_SPEECH if self._no_speech else TIMES)
        parts = (
            [*map("abc".index, p)] if isinstance(p, str) else [TIMES + 50 * p] for p in attempt
        )
        self._tokens[slot] = (token for part in parts for token in part)
        return self._predict(next(self._tokens[slot]))

    def extend(self, tokens, _):
        self.batches.append(len(tokens))
        return [self._predict(next(self._tokens[slot], END)) for slot in range(len(tokens))]

    def move(self, source, target):
        self._attempts[target], self._tokens[target] = self._attempts[source], self._tokens[source]

    def _predict(self, token):
        logits = np.zeros(CONFIG.vocab_size, np.float32)
        logits[token] = 50
        return Prediction(logits, np.zeros(0))


def engine_with(scripts, jobs=({},), slots=4, no_speech=False):
    network = ScriptedNetwork(scripts, slots, no_speech)
    engine = Transcriber(network, Spectrogram(1), nullcontext())
    for number, job in enumerate(jobs):
        engine.add(Window(Transcribe(id=number, samples=pcm(silence(10)), **job), VOCABULARY))
    return engine, network


def run(engine):
    """Each job's segments, in the order in which the jobs end."""
    ended = {}
    while engine.busy:
        for event in engine.step():
            ended[event.job] = [(each.start, each.text, each.end) for each in event.segments]
    return ended


def test_sound_after_the_last_whole_segment_is_heard_again():
    engine, _ = engine_with([(0, "a", 4, 4, "c"), (1, "b", 3)])
    assert run(engine) == {0: [(0, "a", 4), (5, "b", 7)]}


def test_sound_is_heard_again_when_the_last_position_ends_a_segment():
    text = "".join(np.random.default_rng(0).choice([*"abc"], 97))
    engine, _ = engine_with([(0, text, 4), (1, "b", 3)], [{"temperature": 0.1}])
    assert run(engine) == {0: [(0, text, 4), (5, "b", 7)]}


def test_a_segment_without_an_end_lasts_as_long_as_the_sound():
    assert run(engine_with([(0, "ab")])[0]) == {0: [(0, "ab", 10)]}


def test_text_that_repeats_itself_is_tried_again_unless_a_temperature_is_given():
    attempts = [(0, "a" * 200), (0, "abc", 9)]
    assert run(engine_with([attempts])[0]) == {0: [(0, "abc", 9)]}
    assert run(engine_with([attempts], [{"temperature": 0.1}])[0]) == {0: [(0, "a" * 98, 10)]}


def test_a_repetition_that_two_attempts_agree_on_is_what_was_said():
    said, nearly, other = "ab" * 30, "ab" * 29 + "c", "c" * 60
    assert run(engine_with([[(0, said, 9), (0, nearly, 8)]])[0]) == {0: [(0, said, 9)]}
    for loops in ([(0, said, 9), (0, other, 9)], [(0, "a" * 200)] * 2):
        assert run(engine_with([[*loops, (0, "abc", 9)]])[0]) == {0: [(0, "abc", 9)]}


def test_where_nobody_seems_to_speak_only_sure_text_is_kept():
    assert run(engine_with([(0, "a" * 200)], no_speech=True)[0]) == {0: []}
    assert run(engine_with([(0, "abc", 2)], no_speech=True)[0]) == {0: [(0, "abc", 2)]}


def test_windows_share_steps_and_keep_their_text_as_others_leave():
    texts = ["a", "bcbcb", "cc", "abcabc"]
    engine, network = engine_with([(0, text, 5) for text in texts], [{}] * 4)
    for _ in range(5):
        engine.step()
    engine.cancel(1)
    assert run(engine) == {job: [(0, texts[job], 5)] for job in (0, 2, 3)}
    assert network.batches[:2] == [4, 3]


def test_a_short_file_passes_the_later_windows_of_a_long_one():
    engine, _ = engine_with([(0, "ab", 5)] * 4, [{"is_first": False}] * 3 + [{}])
    assert next(iter(run(engine))) == 3


def test_callers_share_the_slots_and_background_work_comes_last():
    callers = [background_caller("x"), "y", "y", "y", "z"]
    engine, _ = engine_with([(0, "ab", 5)] * 5, [{"caller": each} for each in callers], slots=2)
    order = list(run(engine))
    assert (set(order[:2]), order[-1]) == ({1, 4}, 0)


def test_random_logits_give_only_segments_that_go_forward():
    random = np.random.default_rng(0)
    for _ in range(50):
        written = []
        while END not in written and len(written) < 30:
            logits = random.normal(size=CONFIG.vocab_size).astype(np.float32)
            logits[:TIMES] += 7
            VOCABULARY.restrict(logits, written)
            written.append(int(logits.argmax()))
        marks = [(at, token) for at, token in enumerate(written) if token >= TIMES]
        assert marks[0][0] == 0
        assert not set(written) & set(range(START, TIMES))
        assert [token for _, token in marks] == sorted(token for _, token in marks)
        for (opened, start), (closed, end) in zip(marks[::2], marks[1::2], strict=False):
            assert closed > opened + 1
            assert end > start
