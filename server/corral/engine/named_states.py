"""Saving, restoring and erasing a conversation's state when a client asks."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from corral.engine.cache import PrefixCache
from corral.engine.choice import Choice
from corral.engine.disk import DiskShelf
from corral.engine.shelf import Saved
from corral.engine.state_file import Unusable
from corral.engine.tiers import Tiers
from corral.errors import CorralError, InvalidRequest
from corral.protocol import AnyEvent, Failed, ManageState, StateManaged


class _Exchange(NamedTuple):
    prompt: Saved
    whole: Saved
    """With the reply."""


class NamedStates:
    """Clients cannot pick real slots, so their slot ids label the latest reply that had them."""

    def __init__(self, cache: PrefixCache, tiers: Tiers) -> None:
        self._latest: dict[tuple[str, int], _Exchange] = {}
        self._cache = cache
        self._tiers = tiers

    def label(self, finished: Choice) -> None:
        job, sequence = finished.job, finished.sequence
        if job.cache_scope is None:
            self._latest.pop((job.owner, job.slot), None)
        else:
            whole = Saved(sequence.scope, sequence.tokens[: sequence.computed])
            self._latest[job.owner, job.slot] = _Exchange(finished.asked, whole)

    def manage(self, job: ManageState, answer: Callable[[AnyEvent], None]) -> None:
        try:
            if job.action == "save":
                self._save(job, answer)
            else:
                answer(self._restore(job) if job.action == "restore" else self._erase(job))
        except FileNotFoundError:
            answer(_refusal(job, "there is no saved state of that name"))
        except (OSError, Unusable) as error:
            answer(_refusal(job, _cause(error)))
        except CorralError as error:
            answer(Failed.of(job.id, error))

    @property
    def _disk(self) -> DiskShelf:
        if not self._tiers.disk:
            raise InvalidRequest("States go to disk only when the server has --cache-disk.")
        return self._tiers.disk

    def _save(self, job: ManageState, answer: Callable[[AnyEvent], None]) -> None:
        disk, latest = self._disk, self._latest.get((job.owner, job.slot))
        if not (found := latest and self._tiers.find(latest.whole)):
            raise InvalidRequest(
                f"Slot {job.slot} holds nothing: it has had no request with cache_prompt, or the "
                "last one has been evicted or has slid past its context."
            )
        entry, state = found

        def written(write: Future[None]) -> None:
            if error := write.exception():
                answer(_refusal(job, _cause(error)))
            else:
                answer(StateManaged(job.id, len(entry.tokens), len(state)))

        disk.save_named(_file_name(job), entry, state).add_done_callback(written)

    def _restore(self, job: ManageState) -> StateManaged:
        entry, state = self._disk.read_named(_file_name(job))
        if not self._cache.adopt(entry.scope, entry.tokens, state):
            raise InvalidRequest(f"The KV memory has no room for {len(entry.tokens)} more tokens.")
        self._latest[job.owner, job.slot] = _Exchange(entry, entry)
        return StateManaged(job.id, len(entry.tokens), len(state))

    def _erase(self, job: ManageState) -> StateManaged:
        if job.name:
            self._disk.erase_named(_file_name(job))
            return StateManaged(job.id, 0, 0)
        latest = self._latest.pop((job.owner, job.slot), None)
        if not latest:
            return StateManaged(job.id, 0, 0)
        self._tiers.forget(latest.prompt)
        self._tiers.forget(latest.whole)  # After a slide, it does not start with the prompt.
        return StateManaged(job.id, len(latest.whole.tokens), 0)


def _file_name(job: ManageState) -> str:
    return f"{job.name}@{job.owner}" if job.owner else job.name  # No client's name has an @.


def _cause(error: BaseException) -> str:
    """Without the file's path, which is no business of a client's."""
    return getattr(error, "strerror", None) or str(error)


def _refusal(job: ManageState, cause: str) -> Failed:
    message = f"Cannot {job.action} '{job.name}': {cause}."
    return Failed(job.id, message, clients_fault=True, param="filename")
