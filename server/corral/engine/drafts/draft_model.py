"""Drafting with a cheaper model: a small one of the same family, or the model's own MTP head.

It keeps no cache in step with the engine's. It reads a sequence's latest tokens when a draft is
wanted, so it costs nothing while drafts do not pay.
"""

import logging
import time
from collections import Counter
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np

from corral.backends.llama.batch import Floats
from corral.backends.llama.context import DecoderContext
from corral.engine.drafts.draft import MIN_CHANCE, AcceptanceRates, Draft
from corral.engine.sequence import Sequence
from corral.errors import CorralError

SLOTS = 8
WINDOW = 768
"""The draft model sees this many of a sequence's last tokens. Lookup covers the earlier ones."""
MOST_DEPTH = 8

_READ_AT_START = WINDOW // 2
_READ_PER_TOKEN = 16
"""The model reads at most this many tokens for each one generated, so short replies skip it."""
_PRIORS = (0.15, 0.35, 0.55, 0.75, 0.95, 0.75)
"""The usual acceptance rates in five bands of the model's confidence, and in all together."""
_ANY = len(_PRIORS) - 1
_COST_DECAY = 0.998
"""Only drafting is timed, so its cost fades between drafts, or one slow spell would end them."""
_SECONDS_AFTER_FAILURE = 1.0
"""A failure counts as a draft this slow, so that it is not tried again at every step."""

_Input = tuple[list[int], Floats | None]
"""The tokens for the model to read and, for an MTP head, the hidden state before each."""

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Track:
    """The draft model's record of one sequence, which was `length` tokens long when last seen."""

    length: int = 0
    rates: AcceptanceRates = field(default_factory=lambda: AcceptanceRates(_PRIORS))
    states: dict[int, Floats] = field(default_factory=dict)
    """The model's last hidden states, each under the index of the token that follows."""
    drafted: list[tuple[int, int, int]] = field(default_factory=list)
    """The index, the token and the band of confidence of each token of the latest draft."""
    slot: int | None = None
    start: int = 0
    end: int = 0
    """The slot holds the sequence's tokens from `start` to `end`."""

    @property
    def has_room(self) -> bool:
        """Whether it has a slot that can take the sequence's new tokens, and a draft."""
        return self.slot is not None and self.length + MOST_DEPTH - self.start <= WINDOW


@dataclass(eq=False)
class DraftModel:
    context: DecoderContext
    vocab_size: int
    """The size of the served model's vocabulary, which may differ from this one's by padding."""
    cpu_lock: AbstractContextManager[object]
    reads_states: bool
    seconds_per_token: float = 0.0

    def __post_init__(self) -> None:
        self.vocab_size = min(self.vocab_size, self.context.model.vocab.size)
        self._tracks: dict[Sequence, _Track] = {}

    def see(self, sequence: Sequence, start: int, states: Floats) -> None:
        """Take the hidden states that the model gave for the tokens from `start` on."""
        known = self._track(sequence).states
        for following, state in enumerate(states.copy(), start + 1):
            known[following] = state
            known.pop(following - _READ_AT_START - MOST_DEPTH, None)

    def forget(self, sequence: Sequence) -> None:
        self._tracks.pop(sequence, None)

    def acceptance(self, sequence: Sequence, generated: int) -> float:
        """How likely a drafted token is to be accepted now, or 0 if it is too early to draft."""
        track, tokens = self._track(sequence), sequence.tokens
        if not track.drafted:
            track.rates.note(_ANY, _PRIORS[_ANY])  # A poor rate recovers, to be tried again.
        for index, token, confidence in track.drafted:
            if index >= len(tokens):
                break
            track.rates.note(confidence, accepted := tokens[index] == token)
            track.rates.note(_ANY, accepted)
            if not accepted:
                break
        track.drafted.clear()
        unread = len(tokens) - self._first_unread(sequence)
        return track.rates[_ANY] if 0 < unread <= _READ_PER_TOKEN * generated else 0.0

    def propose(self, sequences: list[Sequence], depth: int) -> list[Draft]:
        """Draft up to `depth` tokens for at most `SLOTS` sequences with an acceptance above 0."""
        if not depth:
            self.seconds_per_token *= _COST_DECAY
            return []
        drafts = {sequence: Draft([], []) for sequence in sequences}
        try:
            with self.cpu_lock:
                inputs = {sequence: self._read_in(sequence, sequences) for sequence in sequences}
                for _ in range(depth):
                    inputs = self._extend(inputs, drafts) if inputs else {}
        except CorralError as error:
            _log.warning("The draft model has failed, so replies go on without it: %s", error)
            self.seconds_per_token = _SECONDS_AFTER_FAILURE
            for track in self._tracks.values():
                track.slot = None
            for slot in range(SLOTS):
                self.context.clear(slot)
            return []
        return list(drafts.values())

    def _track(self, sequence: Sequence) -> _Track:
        track = self._tracks.get(sequence)
        if not track or len(sequence.tokens) < track.length:  # A slide has moved its tokens.
            track = self._tracks[sequence] = _Track()
        track.length = len(sequence.tokens)
        return track

    def _first_unread(self, sequence: Sequence) -> int:
        """Where reading goes on or, if too much is missing or the slot is full, begins anew."""
        track, length = self._tracks[sequence], len(sequence.tokens)
        earliest = max([length - _READ_AT_START, 0, *(span.end for span in sequence.spans)])
        if track.has_room:
            earliest = max(earliest, track.end)
        first = length if self.reads_states else earliest
        while first > earliest and first - 1 in track.states:
            first -= 1
        return first

    def _free_slot(self, drafting: list[Sequence]) -> int:
        """If all are taken, the caller that has most gives up one that this step does not need."""
        holders = {t.slot: sequence for sequence, t in self._tracks.items() if t.slot is not None}
        if free := set(range(SLOTS)) - holders.keys():
            return min(free)
        held = Counter(other.caller for other in holders.values())
        spare = (slot for slot, other in holders.items() if other not in drafting)
        slot = max(spare, key=lambda slot: held[holders[slot].caller])
        self._tracks[holders[slot]].slot = None
        return slot

    def _read_in(self, sequence: Sequence, drafting: list[Sequence]) -> _Input:
        """Make a slot ready, and return what the model must read before it can draft."""
        track, first = self._tracks[sequence], self._first_unread(sequence)
        if track.slot is None or not track.has_room or first != track.end:
            track.slot = None
            track.slot = self._free_slot(drafting)
            track.start = first
        self.context.truncate(track.slot, first - track.start)
        track.end = len(sequence.tokens)
        tokens = [token if token < self.vocab_size else 0 for token in sequence.tokens[first:]]
        states = [track.states[at] for at in range(first, track.end) if self.reads_states]
        return tokens, np.stack(states) if states else None

    def _extend(
        self, inputs: dict[Sequence, _Input], drafts: dict[Sequence, Draft]
    ) -> dict[Sequence, _Input]:
        """Add a token to each draft, and return the next inputs of those that should grow."""
        runs = []
        for sequence, (tokens, _) in inputs.items():
            track = self._tracks[sequence]
            assert track.slot is not None
            position = track.end - track.start + len(drafts[sequence].tokens) - len(tokens)
            runs.append((track.slot, tokens, position, 1))
        states = [rows for _, rows in inputs.values() if rows is not None]
        size, started = sum(len(run[1]) for run in runs), time.perf_counter()
        logits = self.context.decode(runs, np.concatenate(states) if states else None)

        following, end = {}, 0
        for (sequence, (tokens, _)), row in zip(inputs.items(), logits, strict=True):
            token = self._add_token(sequence, drafts[sequence], row[: self.vocab_size])
            end += len(tokens)
            if drafts[sequence].chances[-1] > MIN_CHANCE:
                state = self.context.states(size)[end - 1 : end].copy() if states else None
                following[sequence] = [token], state
        if size <= MOST_DEPTH * len(runs):
            self.seconds_per_token += (time.perf_counter() - started - self.seconds_per_token) / 4
        return following

    def _add_token(self, sequence: Sequence, draft: Draft, logits: Floats) -> int:
        track, token = self._tracks[sequence], int(logits.argmax())
        probability = np.nan_to_num(1 / np.exp(logits - logits[token]).sum())
        confidence = min(int(probability * _ANY), _ANY - 1)
        track.drafted.append((track.end + len(draft.tokens), token, confidence))
        draft.chances.append((draft.chances[-1] if draft.chances else 1) * track.rates[confidence])
        draft.tokens.append(token)
        return token
