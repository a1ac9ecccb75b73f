"""The encoder's order and failures, on lanes whose vector for an input is its first token."""

from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corral.engine.encode.encoder import Encoder
from corral.engine.encode.queue import EncoderQueue, Encoding, Input
from corral.errors import CorralError
from corral.protocol import Failed, Scores
from corral.protocol.background import background_caller

REFUSED, CRASHING, NOT_FINITE = 97, 98, 99


class EchoLane:
    slots = 64

    def __init__(self, batch_size=512):
        self.batch_size = batch_size
        self.calls = []

    def use_threads(self, threads):
        self.threads = threads

    def encode(self, inputs, rows=None):
        self.calls.append((sum(map(len, inputs)), self.threads))
        firsts = np.array([tokens[:1] for tokens in inputs], np.float32)
        if REFUSED in firsts:
            raise CorralError("llama.cpp failed with status -2")
        if CRASHING in firsts:
            raise MemoryError
        return np.where(firsts == NOT_FINITE, np.nan, firsts)


def job(number, inputs, caller=""):
    def result(rows):
        return Scores(number, rows[:, 0].tolist())

    return Encoding(number, caller, "rerank", list(map(Input, inputs)), result)


def answers(lanes, *jobs):
    encoder = Encoder(lanes, lambda: 4, None, nullcontext())
    for each in jobs:
        encoder.add(each)
    events = []
    while encoder.busy:
        events += encoder.step()
    assert sorted(event.job for event in events) == [each.job for each in jobs]
    return {event.job: event for event in events}


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize(
    ("token", "message"), [(REFUSED, "status -2"), (CRASHING, "log"), (NOT_FINITE, "not finite")]
)
def test_a_failing_input_fails_its_own_job_once_and_no_other(lanes, token, message):
    good = [[n % 90] * 20 for n in range(200)]
    bad = job(1, [[1], [token]] * 300)
    ended = answers([EchoLane() for _ in range(lanes)], job(0, good), bad, job(2, [[7]], "other"))
    assert isinstance(ended[1], Failed)
    assert message in ended[1].message
    assert ended[0].logits == [tokens[0] for tokens in good]
    assert ended[2].logits == [7]


def test_an_answer_that_cannot_be_made_fails_its_own_job():
    bad = job(0, [[1]])
    bad.result = lambda rows: 1 / 0
    ended = answers([EchoLane()], bad, job(1, [[2]]))
    assert (type(ended[0]), ended[1].logits) == (Failed, [2])


def test_long_inputs_run_in_the_first_lane_with_every_thread():
    first, second = EchoLane(8192), EchoLane(1024)
    inputs = [[n] * (5000 if n % 3 else 200) for n in range(30)]
    assert answers([first, second], job(0, inputs))[0].logits == list(range(30))
    assert [threads for tokens, threads in first.calls if tokens == 5000] == [4] * 20


def packed(queue, count):
    return [encoding for _ in range(count) for encoding, _ in queue.pack(256, 1, 8192)]


@given(jobs=st.integers(1, 40), long=st.integers(1, 500), short=st.integers(1, 500))
def test_keys_get_equal_tokens_however_many_jobs_they_send(jobs, long, short):
    queue = EncoderQueue()
    for number in range(jobs):
        queue.add(job(number, [[0] * long] * (300 // jobs + 1), "busy"))
    packed(queue, 50)
    queue.add(job(jobs, [[0] * short] * 200, "late"))
    turns = Counter(encoding.caller for encoding in packed(queue, 150))
    assert abs(turns["busy"] * long - turns["late"] * short) <= max(long, short)


def test_a_stream_of_short_queries_does_not_starve_a_long_input():
    queue = EncoderQueue()
    queue.add(job(0, [[0] * 1000], "patient"))
    order = []
    for number in range(1, 120):
        queue.add(job(number, [[0] * 10], f"key {number}"))
        order += [encoding.job for encoding in packed(queue, 1)]
    assert order.index(0) == 99


def test_a_query_overtakes_its_own_keys_corpus_and_a_cancelled_job_leaves():
    queue = EncoderQueue()
    queue.add(job(0, [[0]] * 100))
    queue.add(job(1, [[0]]))
    assert [encoding.job for encoding in packed(queue, 3)] == [0, 1, 0]
    queue.remove(0)
    assert not queue


@given(*[st.lists(st.integers(0, 2), max_size=6)] * 2)
def test_an_input_keeps_its_tokens_whatever_prefix_it_is_offered(tokens, prefix):
    stored = Input(tokens, prefix=np.array(prefix, np.int32))
    assert (stored.tokens, len(stored)) == (tokens, len(tokens))


def test_background_inputs_come_last_and_in_packs_of_their_own():
    queue = EncoderQueue()
    queue.add(job(1, [[1]] * 3, background_caller("ann")))
    queue.add(job(2, [[2] * 100] * 3, "ann"))
    packs = [[each.job for each, _ in queue.pack(256, 64, 512)] for _ in range(3)]
    assert packs == [[2, 2], [2], [1, 1, 1]]
