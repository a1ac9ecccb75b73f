"""The engine's part in saving, restoring and erasing a conversation's state when a client asks."""

from typing import NamedTuple

from corral.engine.cache.prefix_cache import PrefixCache
from corral.engine.cache.state_file import StateFile
from corral.engine.cache.state_store import Saved
from corral.engine.cache.tiers import Tiers
from corral.engine.generate.choice import Choice
from corral.errors import InvalidRequest
from corral.fair_cache import FairCache
from corral.protocol import Adapters, ManageState

MOST_LABELLED_TOKENS = 2**23
"""In all labels of a worker. It is far more than the KV memory and the host's hold states for."""
_LABEL_TOKENS = 256
"""A label itself takes the memory of about this many tokens, which bounds their number."""


class _Exchange(NamedTuple):
    prompt: Saved
    whole: Saved
    """With the reply."""
    adapters: Adapters | None


class NamedStates:
    """Clients cannot pick real slots, so their slot ids label the latest reply that had them."""

    def __init__(self, cache: PrefixCache, tiers: Tiers) -> None:
        self._latest = FairCache[tuple[str, int], _Exchange](MOST_LABELLED_TOKENS)
        self._cache = cache
        self._tiers = tiers

    def label(self, finished: Choice) -> None:
        job, sequence = finished.job, finished.sequence
        if job.cache_scope is None:
            self._latest.pop((job.owner, job.slot))
        else:
            whole = Saved(sequence.scope, sequence.tokens[: sequence.computed])
            exchange = _Exchange(finished.asked, whole, job.adapters)
            self._put((job.owner, job.slot), exchange, job.caller)

    def copy(self, job: ManageState) -> StateFile:
        """The state of the job's slot."""
        latest = self._latest.get((job.owner, job.slot))
        if not latest or not (found := self._tiers.find(latest.whole)):
            raise InvalidRequest(
                f"Slot {job.slot} holds nothing: it has had no request with cache_prompt, or the "
                "last one has been evicted or has slid past its context."
            )
        return StateFile(*found, latest.adapters)

    def restore(self, job: ManageState, file: StateFile) -> None:
        entry = file.entry
        if not self._cache.adopt(entry.scope, entry.tokens, file.state, job.caller):
            raise InvalidRequest(f"The KV memory has no room for {len(entry.tokens)} more tokens.")
        self._put((job.owner, job.slot), _Exchange(entry, entry, file.adapters), job.caller)

    def erase(self, job: ManageState) -> int:
        """Forget the state of the job's slot, and return how many tokens it had."""
        if not (latest := self._latest.pop((job.owner, job.slot))):
            return 0
        self._tiers.forget(latest.prompt)
        self._tiers.forget(latest.whole)  # After a slide, it does not start with the prompt.
        return len(latest.whole.tokens)

    def _put(self, label: tuple[str, int], exchange: _Exchange, caller: str) -> None:
        size = _LABEL_TOKENS + len(exchange.prompt.tokens) + len(exchange.whole.tokens)
        self._latest.put(label, exchange, caller, size)
