"""Making one call into the model, and keeping track of what calls cost."""

import time
from contextlib import AbstractContextManager

import numpy as np

from corral.backends.llama.adapters import AdapterSwitch
from corral.backends.llama.batch import Floats
from corral.backends.llama.context import DecoderContext
from corral.backends.llama.layouts import Layouts
from corral.backends.llama.projector import Projector
from corral.engine.drafts.costs import StepCosts
from corral.engine.drafts.draft_model import DraftModel
from corral.engine.generate.media import MediaEncoder
from corral.engine.generate.shapes import PromptBudget
from corral.engine.sequence import Chunk

ADAPTER_SECONDS = 0.25
"""How long one set of adapters runs while another waits. A switch costs a few steps."""
_MOST_LOGITS = 2**25
"""In one call. llama.cpp keeps two copies, and never gives their memory back."""


class Runner:
    def __init__(
        self,
        context: DecoderContext,
        budget: PromptBudget,
        adapters: AdapterSwitch,
        layouts: Layouts,
        projector: Projector | None,
        drafter: DraftModel | None,
        turn: AbstractContextManager[object],
    ) -> None:
        """`turn` is held while the model computes."""
        self.budget = budget
        self.costs = StepCosts()
        self.drafter = drafter
        self.most_outputs = _MOST_LOGITS // context.model.vocab.size
        self._context = context
        self._adapters = adapters
        self._layouts = layouts
        self._encoder = MediaEncoder(projector, turn) if projector else None
        self._turn = turn
        self._switched = 0.0

    def adapters_had_their_turn(self) -> bool:
        return time.perf_counter() - self._switched > ADAPTER_SECONDS

    def begin_step(self, *, shared: bool) -> None:
        if self._encoder:
            self._encoder.begin_step(shared=shared)

    def ready(self, call: list[Chunk]) -> bool:
        """False for a span whose encoding needs more steps than this one."""
        span = call[0].sequence.span_at(call[0].start)
        return not (self._encoder and span) or self._encoder.ready(span.media)

    def run(self, call: list[Chunk]) -> Floats:
        """The logits that the chunks ask for. A span has a call to itself."""
        first = call[0].sequence
        switching = first.adapters != self._adapters.active
        with self._turn:
            if switching:
                self._adapters.use(first.adapters)
            self._layouts.fit(sum(chunk.size + len(chunk.draft) for chunk in call))
            logits = self._media(call[0]) if first.span_at(call[0].start) else self._text(call)
        if switching:
            self._switched = time.perf_counter()
        return logits

    def _text(self, call: list[Chunk]) -> Floats:
        runs = []
        for chunk in call:
            sequence, start, end, draft = chunk
            assert sequence.slot is not None
            tokens = sequence.tokens[start:end]
            tokens.extend(draft)
            runs.append((sequence.slot, tokens, sequence.position(start), chunk.outputs))
        started = time.perf_counter()
        logits = self._context.decode(runs)
        seconds, size = time.perf_counter() - started, sum(len(run[1]) for run in runs)
        self.budget.observe(size, seconds)
        if all(chunk.size == 1 for chunk in call):
            self.costs.observe(size, seconds)
        if self.drafter and self.drafter.reads_states:
            states = self._context.states(size)
            for chunk, (_, ran, _, _) in zip(call, runs, strict=True):
                self.drafter.see(chunk.sequence, chunk.start, states[: len(ran)])
                states = states[len(ran) :]
        return logits

    def _media(self, chunk: Chunk) -> Floats:
        sequence, span = chunk.sequence, chunk.sequence.span_at(chunk.start)
        assert self._encoder
        assert span
        assert sequence.slot is not None
        position = sequence.position(chunk.start)
        self._encoder.projector.decode(self._context, span.media.chunk, sequence.slot, position)
        return np.empty((0, 0), np.float32)
