"""Guessing with a cheaper model: a small one of the same family, or the model's own MTP head.

It keeps no cache in step with the engine's. It reads a sequence's latest tokens when a draft is
wanted, so it costs nothing while drafts do not pay.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np

from corral.backends.llama.batch import Floats
from corral.backends.llama.context import DecoderContext
from corral.engine.drafts.draft import HOPELESS, Draft, Odds
from corral.engine.sequence import Sequence
from corral.errors import CorralError

SLOTS = 8
WINDOW = 768
"""The most tokens of a sequence that it looks back on. Copying from further is lookup's job."""
DEEPEST = 8

_READ_AT_START = WINDOW // 2
_READ_PER_TOKEN = 16
"""Reading in waits until the reply is long enough to suggest that it will be repaid."""
_BY_CONFIDENCE = (0.15, 0.35, 0.55, 0.75, 0.95)
_ANY = len(_BY_CONFIDENCE)
_USUAL = 0.75
_COST_FADES_TO = 0.998
"""In a step without guesses. Only a guess is timed, so a slow spell would end them for good."""
_SECONDS_AFTER_FAILURE = 1.0
"""A failure counts as a guess this slow, so that it is not tried again at every step."""

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Track:
    """What is known about one sequence."""

    length: int = 0
    """The sequence's, when it was last seen."""
    odds: Odds = field(default_factory=lambda: Odds([*_BY_CONFIDENCE, _USUAL]))
    states: dict[int, Floats] = field(default_factory=dict)
    """The model's last hidden states, each under the index of the token that follows."""
    guesses: list[tuple[int, int, int]] = field(default_factory=list)
    """The latest: each an index, a token, and how confident the guess was."""
    slot: int | None = None
    start: int = 0
    end: int = 0
    """The slot holds the sequence's tokens from `start` to `end`."""

    @property
    def has_room(self) -> bool:
        """Whether it has a slot that can take the sequence's new tokens, and a draft."""
        return self.slot is not None and self.length + DEEPEST - self.start <= WINDOW


class DraftModel:
    def __init__(
        self,
        context: DecoderContext,
        vocabulary: int,
        turn: AbstractContextManager[object],
        *,
        reads_states: bool,
        before_call: Callable[[int], None] = lambda tokens: None,
    ) -> None:
        """`vocabulary` is the size of the served model's, which may differ by its padding."""
        self.reads_states = reads_states
        self.seconds = 0.0
        """What one token of each draft costs."""
        self._context = context
        self._vocabulary = min(vocabulary, context.model.vocab.size)
        self._turn = turn
        self._before_call = before_call
        self._tracks: dict[Sequence, _Track] = {}

    def see(self, sequence: Sequence, start: int, states: Floats) -> None:
        """Take the hidden states that the model gave for the tokens from `start` on."""
        known = self._track(sequence).states
        for following, state in enumerate(states.copy(), start + 1):
            known[following] = state
            known.pop(following - _READ_AT_START - DEEPEST, None)

    def forget(self, sequence: Sequence) -> None:
        self._tracks.pop(sequence, None)

    def acceptance(self, sequence: Sequence, generated: int) -> float:
        """How likely a guess is to be right now. 0 if none is to be made yet."""
        track, tokens = self._track(sequence), sequence.tokens
        if not track.guesses:
            track.odds.note(_ANY, _USUAL)  # Doubt fades, so that it is tried again.
        for index, token, confidence in track.guesses:
            right = index < len(tokens) and tokens[index] == token
            if index < len(tokens):
                track.odds.note(confidence, right)
                track.odds.note(_ANY, right)
            if not right:
                break
        track.guesses.clear()
        unread = len(tokens) - self._first_unread(sequence)
        return track.odds[_ANY] if 0 < unread <= _READ_PER_TOKEN * generated else 0.0

    def guess(self, sequences: list[Sequence], depth: int) -> list[Draft]:
        """For at most `SLOTS` sequences, each with an acceptance above 0. Depth 0 gives none."""
        if not depth:
            self.seconds *= _COST_FADES_TO
            return []
        drafts = {sequence: Draft([], []) for sequence in sequences}
        try:
            with self._turn:
                inputs = {sequence: self._read_in(sequence, sequences) for sequence in sequences}
                for _ in range(depth):
                    inputs = self._extend(inputs, drafts) if inputs else {}
        except CorralError as error:
            _log.warning("The draft model has failed, so replies go on without it: %s", error)
            self.seconds = _SECONDS_AFTER_FAILURE
            for track in self._tracks.values():
                track.slot = None
            for slot in range(SLOTS):
                self._context.clear(slot)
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

    def _free_slot(self, guessing: list[Sequence]) -> int:
        """If all are taken, the key that has most gives up one that this step does not need."""
        holders = {
            each.slot: other for other, each in self._tracks.items() if each.slot is not None
        }
        if free := set(range(SLOTS)) - holders.keys():
            return min(free)
        held = Counter(other.caller for other in holders.values())
        spare = (slot for slot, other in holders.items() if other not in guessing)
        slot = max(spare, key=lambda slot: held[holders[slot].caller])
        self._tracks[holders[slot]].slot = None
        return slot

    def _read_in(
        self, sequence: Sequence, guessing: list[Sequence]
    ) -> tuple[list[int], Floats | None]:
        """Make a slot ready, and return what the model must read before its first guess."""
        track, first = self._tracks[sequence], self._first_unread(sequence)
        if track.slot is None or not track.has_room or first != track.end:
            track.slot = None
            track.slot = self._free_slot(guessing)
            track.start = first
        self._context.truncate(track.slot, first - track.start)
        track.end = len(sequence.tokens)
        tokens = [token if token < self._vocabulary else 0 for token in sequence.tokens[first:]]
        states = [track.states[at] for at in range(first, track.end) if self.reads_states]
        return tokens, np.stack(states) if states else None

    def _extend(
        self,
        inputs: dict[Sequence, tuple[list[int], Floats | None]],
        drafts: dict[Sequence, Draft],
    ) -> dict[Sequence, tuple[list[int], Floats | None]]:
        """Add a token to each draft, and return the next inputs of those that are worth more."""
        runs = []
        for sequence, (tokens, _) in inputs.items():
            track = self._tracks[sequence]
            assert track.slot is not None
            position = track.end - track.start + len(drafts[sequence].tokens) - len(tokens)
            runs.append((track.slot, tokens, position, 1))
        states = [rows for _, rows in inputs.values() if rows is not None]
        size, started = sum(len(run[1]) for run in runs), time.perf_counter()
        self._before_call(size)
        logits = self._context.decode(runs, np.concatenate(states) if states else None)

        following, end = {}, 0
        for (sequence, (tokens, _)), row in zip(inputs.items(), logits, strict=True):
            token = self._add_guess(sequence, drafts[sequence], row[: self._vocabulary])
            end += len(tokens)
            if drafts[sequence].chances[-1] > HOPELESS:
                state = self._context.states(size)[end - 1 : end].copy() if states else None
                following[sequence] = [token], state
        if size <= DEEPEST * len(runs):
            self.seconds += (time.perf_counter() - started - self.seconds) / 4
        return following

    def _add_guess(self, sequence: Sequence, draft: Draft, logits: Floats) -> int:
        track, token = self._tracks[sequence], int(logits.argmax())
        probability = np.nan_to_num(1 / np.exp(logits - logits[token]).sum())
        confidence = min(int(probability * _ANY), _ANY - 1)
        track.guesses.append((track.end + len(draft.tokens), token, confidence))
        draft.chances.append((draft.chances[-1] if draft.chances else 1) * track.odds[confidence])
        draft.tokens.append(token)
        return token
