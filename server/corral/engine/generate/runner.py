"""Making one call into the model, and keeping track of what calls cost."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from corral.backends.llama.adapters import AdapterSwitch
from corral.backends.llama.batch import Floats
from corral.backends.llama.context import DecoderContext
from corral.backends.llama.projector import Projector
from corral.engine.drafts.assistant import Drafter
from corral.engine.drafts.costs import StepCosts
from corral.engine.generate.branches import runs_of
from corral.engine.generate.media import MediaEncoder
from corral.engine.generate.shapes import PrefillBudget
from corral.engine.sequence import Chunk

_ADAPTER_TURN_SECONDS = 0.25
"""One set of adapters runs this long while another waits, because a switch costs a few steps."""
MOST_LOGITS_PER_CALL = 2**25
"""llama.cpp keeps two copies of a call's logits, and never gives their memory back."""


@dataclass(eq=False)
class Runner:
    context: DecoderContext
    budget: PrefillBudget
    adapters: AdapterSwitch
    projector: Projector | None
    drafter: Drafter | None
    cpu_lock: AbstractContextManager[object]
    free_threads: Callable[[], int]

    def __post_init__(self) -> None:
        self.costs = StepCosts()
        self.most_outputs = MOST_LOGITS_PER_CALL // self.context.model.vocab.size
        self.media = MediaEncoder(self.projector, self.cpu_lock) if self.projector else None
        # llama.cpp cuts a recurrent model's call into passes of equal shape anyway.
        self.mixes_shapes = self.context.is_batch_invariant and not self.context.model.recurrent
        self._switched_at = 0.0

    def adapter_turn_is_over(self) -> bool:
        return time.perf_counter() - self._switched_at > _ADAPTER_TURN_SECONDS

    def run(self, call: list[Chunk]) -> Floats | None:
        """The logits that the chunks ask for. None if the call is a span that is still encoding."""
        first, start = call[0].sequence, call[0].start
        span = first.span_at(start)
        if span and self.media and not self.media.ready(span.media):
            return None
        switching = first.adapters != self.adapters.active
        if self.context.is_batch_invariant:  # ggml's attention rounds by the number of threads.
            for context in (self.context, *([self.drafter.context] if self.drafter else [])):
                context.use_threads(self.free_threads())
        with self.cpu_lock:
            if switching:
                self.adapters.use(first.adapters)
            if span and self.projector:
                assert first.slot is not None
                position = first.position(start)
                self.projector.decode(self.context, span.media.chunk, first.slot, position)
            logits = np.empty((0, 0), np.float32) if span else self._decode(call)
        if switching:
            self._switched_at = time.perf_counter()
        return logits

    def _decode(self, call: list[Chunk]) -> Floats:
        runs = [run for chunk in call for run in runs_of(chunk)]
        started = time.perf_counter()
        logits = self.context.decode(runs)
        seconds, size = time.perf_counter() - started, sum(len(run[1]) for run in runs)
        self.budget.observe(size, seconds)
        if all(chunk.size == 1 for chunk in call):
            self.costs.observe(size, seconds)
        if self.drafter and self.drafter.reads_states:
            for chunk, states in zip(call, self.context.states(runs), strict=True):
                self.drafter.see(chunk.sequence, chunk.end + len(chunk.draft) - len(states), states)
        return logits
