"""Running Gemma 4's draft head, which has no KV memory and attends over the served model's."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

import numpy as np

from corral.backends.llama.batch import Floats
from corral.backends.llama.context import DecoderContext
from corral.engine.drafts.draft_model import DraftModel
from corral.engine.drafts.tree import Path
from corral.engine.sequence import Sequence


@dataclass(eq=False)
class Assistant:
    """Its methods are those of a `DraftModel`."""

    context: DecoderContext
    vocab_size: int
    cpu_lock: AbstractContextManager[object]
    reads_states: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self._seen: dict[Sequence, dict[int, Floats]] = {}
        """The states from each sequence's latest call, under the index of the token after."""
        self._states: dict[Sequence, Floats] = {}
        """The state before the last token of each sequence's path."""

    def see(self, sequence: Sequence, start: int, states: Floats) -> None:
        self._seen[sequence] = dict(enumerate(states.copy(), start + 1))

    def forget(self, sequence: Sequence) -> None:
        self._seen.pop(sequence, None)
        self._states.pop(sequence, None)

    def reset(self) -> None:
        """Its calls write to no memory, so one that has failed leaves nothing behind."""

    def catch_up(self, sequence: Sequence, drafting: Collection[Sequence]) -> bool:
        if (state := self._seen.get(sequence, {}).get(sequence.computed)) is not None:
            self._states[sequence] = state
        return state is not None

    def unread(self, sequence: Sequence, path: Path = ()) -> int:
        return 1

    def logits(self, lines: Mapping[Sequence, list[Path]]) -> Floats:
        runs = []
        for sequence, (path,) in lines.items():
            assert sequence.slot is not None
            token = (path or sequence.tokens)[-1]
            # It was trained to read every token of a path at the position of the path's root.
            position = sequence.position(sequence.computed)
            runs.append((sequence.slot, [token if token < self.vocab_size else 0], position, 1))
        with self.cpu_lock:
            logits = self.context.decode(runs, np.stack([self._states[each] for each in lines]))
        for sequence, own in zip(lines, self.context.states(runs), strict=True):
            self._states[sequence] = own[-1].copy()
        return logits[:, : self.vocab_size]


Drafter: TypeAlias = DraftModel | Assistant
