"""The engine's part in saving, restoring and erasing a conversation's state when a client asks."""

from collections.abc import Iterator
from typing import NamedTuple

from corral.engine.cache.state_file import StateFile
from corral.engine.cache.state_store import Prefix
from corral.engine.cache.tiers import Tiers
from corral.engine.generate.choice import Choice
from corral.fair_cache import FairCache
from corral.protocol import Adapters, Generate, ManageState

MOST_LABELLED_TOKENS = 2**23
"""A worker's labels hold this many tokens together, far more than its memory has states for."""
_LABEL_TOKENS = 256
"""A label itself takes the memory of about this many tokens, which bounds their number."""


class _Exchange(NamedTuple):
    prompt: Prefix
    with_reply: Prefix
    adapters: Adapters | None
    next_turn: Prefix | None = None
    """What was read ahead after the reply. It repeats the conversation, in other tokens."""

    @property
    def prefixes(self) -> list[Prefix]:
        return [each for each in (self.prompt, self.with_reply, self.next_turn) if each]


class NamedStates:
    """Clients cannot pick real slots, so an `id_slot` is a label on the last reply that had it."""

    def __init__(self, tiers: Tiers) -> None:
        self._labels = FairCache[tuple[str, int], _Exchange](MOST_LABELLED_TOKENS)
        self._tiers = tiers

    def label(self, finished: Choice) -> None:
        job, sequence = finished.job, finished.sequence
        if job.cache_scope is None:
            self._labels.pop((job.owner, job.slot_label))
        else:
            with_reply = Prefix(sequence.scope, sequence.tokens[: sequence.computed])
            exchange = _Exchange(finished.prompt_prefix, with_reply, job.adapters)
            self._put((job.owner, job.slot_label), exchange, job.caller)

    def label_next_turn(self, job: Generate, prefix: Prefix) -> None:
        if latest := self._labels.get(label := (job.owner, job.slot_label)):
            self._put(label, latest._replace(next_turn=prefix), job.caller)

    def copies(self, job: ManageState) -> Iterator[StateFile]:
        """Copies of the state that has the job's label. Iterating over them may read the disk."""
        if not (latest := self._labels.get((job.owner, job.slot_label))):
            return iter(())
        return (StateFile(*found, latest.adapters) for found in self._tiers.find(latest.with_reply))

    def restore(self, job: ManageState, file: StateFile) -> None:
        entry = file.entry
        self._tiers.adopt(entry, file.state, job.caller)
        self._put((job.owner, job.slot_label), _Exchange(entry, entry, file.adapters), job.caller)

    def erase(self, job: ManageState) -> int:
        """Forget the state that has the job's label, and return how many tokens it had."""
        if not (latest := self._labels.pop((job.owner, job.slot_label))):
            return 0
        for prefix in latest.prefixes:  # A slide or a template may have made them unrelated.
            self._tiers.forget(prefix.scope, prefix.tokens)
        return len(latest.with_reply.tokens)

    def _put(self, label: tuple[str, int], exchange: _Exchange, caller: str) -> None:
        size = _LABEL_TOKENS + sum(len(prefix.tokens) for prefix in exchange.prefixes)
        self._labels.put(label, exchange, caller, size)
