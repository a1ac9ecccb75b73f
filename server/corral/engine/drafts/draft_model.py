"""Running a cheaper model ahead: a small one of the same family, or the model's own MTP head.

It keeps no cache in step with the engine's. It reads a sequence's latest tokens when a guess is
wanted, so it costs nothing while guesses do not pay.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

import numpy as np

from corral.backends.llama.batch import Floats
from corral.backends.llama.context import DecoderContext
from corral.engine.drafts.tree import Path
from corral.engine.sequence import Sequence

SLOTS = 4
WINDOW = 1024
"""The draft model sees this many of a sequence's last tokens. Lookup covers the earlier ones."""
MOST_DEPTH = 12
READ_PER_STEP = 64
"""The model catches up with a sequence by this many tokens a step, so that no step stalls."""

_READ_AT_START = WINDOW // 4


@dataclass(slots=True)
class _Track:
    """The draft model's record of one sequence, which was `length` tokens long when last seen."""

    length: int = 0
    states: dict[int, Floats] = field(default_factory=dict)
    """The served model's last hidden states, each under the index of the token that follows."""
    own_state: Floats | None = None
    """An MTP head's own hidden state after the last token that it read."""
    slot: int | None = None
    start: int = 0
    end: int = 0
    drafted: Path = ()
    """The slot holds the sequence's tokens from `start` to `end`, and then these."""

    @property
    def has_room(self) -> bool:
        """Whether it has a slot that can take the sequence's new tokens, and a draft."""
        return self.slot is not None and self.length + MOST_DEPTH - self.start <= WINDOW


def _common_length(one: Iterable[int], other: Iterable[int]) -> int:
    return sum(1 for _ in takewhile(bool, map(eq, one, other)))


@dataclass(eq=False)
class DraftModel:
    context: DecoderContext
    vocab_size: int
    """The tokens that both models have. Their vocabularies may differ by padding."""
    cpu_lock: AbstractContextManager[object]
    reads_states: bool
    """Whether it needs the hidden state before each token, and so reads a path token by token."""

    def __post_init__(self) -> None:
        self._tracks: dict[Sequence, _Track] = {}

    def see(self, sequence: Sequence, start: int, states: Floats) -> None:
        """Take the hidden states that the served model gave for the tokens from `start` on."""
        known = self._track(sequence).states
        for following, state in enumerate(states.copy(), start + 1):
            known[following] = state
            known.pop(following - _READ_AT_START - READ_PER_STEP, None)

    def forget(self, sequence: Sequence) -> None:
        self._tracks.pop(sequence, None)

    def reset(self) -> None:
        """Empty all slots, whose contents are unknown after a call has failed."""
        for track in self._tracks.values():
            track.slot = None
        for slot in range(SLOTS):
            self.context.clear(slot)

    def catch_up(self, sequence: Sequence, drafting: Collection[Sequence]) -> bool:
        """Read on towards a sequence's end, and return whether `logits` may be asked about it.

        It takes no slot from the sequences in `drafting`, of which there are at most `SLOTS`.
        """
        track, tokens = self._track(sequence), sequence.tokens
        # An MTP head reads accepted tokens again, with the served model's states this time.
        if not self.reads_states:
            track.end += _common_length(track.drafted, tokens[track.end : -1])
        track.drafted, first = (), self._first_unread(sequence)
        if track.slot is None or not track.has_room or first != track.end:
            track.slot = None
            track.slot = self._free_slot(drafting)
            track.start = track.end = first
        if self.unread(sequence) > READ_PER_STEP:
            self._read({sequence: []})
            return False
        return first < len(tokens)

    def unread(self, sequence: Sequence, path: Path = ()) -> int:
        """How many tokens the model must read to tell what follows `path`."""
        track = self._tracks[sequence]
        kept = _common_length(track.drafted, path[:-1])
        return len(sequence.tokens) - track.end + len(path) - kept

    def logits(self, lines: Mapping[Sequence, list[Path]]) -> Floats:
        """A row for what follows each path. In a line, each is one token longer than the last.

        The empty path may be asked about only first after `catch_up`.
        """
        return self._read(lines)[:, : self.vocab_size]

    def _read(self, lines: Mapping[Sequence, list[Path]]) -> Floats:
        runs, states = [], list[Floats]()
        for sequence, line in lines.items():
            track, path = self._tracks[sequence], line[-1] if line else ()
            assert track.slot is not None
            kept = _common_length(track.drafted, path[: len(path) - len(line)])
            self.context.truncate(track.slot, position := track.end - track.start + kept)
            end = min(len(sequence.tokens), track.end + READ_PER_STEP)
            unread = [*sequence.tokens[track.end : end], *path[kept:]]
            tokens = [token if token < self.vocab_size else 0 for token in unread]
            runs.append((track.slot, tokens, position, len(line)))
            if self.reads_states:
                states += (track.states[at] for at in range(track.end, end))
                states += [track.own_state] if path and track.own_state is not None else []
            track.end, track.drafted = end, path
        with self.cpu_lock:
            logits = self.context.decode(runs, np.stack(states) if states else None)
        if states:
            for sequence, own in zip(lines, self.context.states(runs), strict=True):
                self._tracks[sequence].own_state = own[-1].copy()
        return logits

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

    def _free_slot(self, drafting: Collection[Sequence]) -> int:
        """If all are taken, the caller that has most gives up one that this step does not need."""
        holders = {t.slot: sequence for sequence, t in self._tracks.items() if t.slot is not None}
        if free := set(range(SLOTS)) - holders.keys():
            return min(free)
        held = Counter(other.caller for other in holders.values())
        spare = (slot for slot, other in holders.items() if other not in drafting)
        slot = max(spare, key=lambda slot: held[holders[slot].caller])
        self._tracks[holders[slot]].slot = None
        return slot
