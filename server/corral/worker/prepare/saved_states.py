"""Answering `ManageState` on an intake thread, so that the engine never waits for the disk."""

from array import array
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import TypeVar

from corral.engine.cache.disk import DiskStateStore
from corral.engine.cache.state_file import StateFile, Unusable
from corral.engine.generate.prompt import Prompt
from corral.errors import InvalidRequest
from corral.protocol import Generate, ManageState, Sampling, StateManaged
from corral.worker.prepare.generation import ServedGenerator

T = TypeVar("T")


@dataclass
class SavedStates:
    served: ServedGenerator
    to_engine: Callable[[Callable[[], None]], None]
    """It queues a call for the engine's thread."""

    def manage(self, job: ManageState) -> StateManaged | None:
        """Returns None if the engine has to compute the state again, and will answer itself."""
        action = {"save": self._save, "restore": self._restore, "erase": self._erase}[job.action]
        try:
            return action(job)
        except FileNotFoundError:
            raise _refusal(job, "there is no saved state of that name") from None
        except (OSError, Unusable) as error:
            # The cause is given without the file's path, which is no business of a client's.
            raise _refusal(job, getattr(error, "strerror", None) or str(error)) from None

    @property
    def _disk(self) -> DiskStateStore:
        if not (disk := self.served.engine.tiers.disk):
            raise InvalidRequest("States go to disk only when the server has --cache-disk.")
        return disk

    def _save(self, job: ManageState) -> StateManaged:
        disk = self._disk
        if not (file := next(self._in_engine(job, self.served.engine.states.copies), None)):
            raise InvalidRequest(
                f"Slot {job.slot_label} holds nothing: it has had no request with cache_prompt, "
                "or the last one has been evicted or has slid past its context."
            )
        disk.save_named(job.name, job.owner, file)
        return StateManaged(job.id, len(file.entry.tokens), len(file.state))

    def _restore(self, job: ManageState) -> StateManaged | None:
        file = self._disk.read_named(job.name, job.owner)
        if file.adapters is None and not self.served.has_adapters:
            file = file._replace(adapters=())
        if not file.state:
            return self._compute_again(job, file)
        self._in_engine(job, partial(self.served.engine.states.restore, file=file))
        return StateManaged(job.id, len(file.entry.tokens), len(file.state))

    def _compute_again(self, job: ManageState, file: StateFile) -> StateManaged | None:
        """Have the engine prefill the file's tokens, for a state that cannot be loaded.

        The file lacks its media, so this stops at the first picture or sound. A state whose
        adapters are not known is not computed at all. A later request computes what is missing.
        """
        served = self.served
        tokens = served.tokenizer.checked(list(takewhile((0).__le__, file.entry.tokens)), None)
        del tokens[served.facts.ctx_size - 1 :]
        if not tokens or file.adapters is None:
            return StateManaged(job.id, 0, 0)
        request = Generate([], Sampling(), max_tokens=0, adapters=file.adapters)
        request.id, request.caller = job.id, job.caller
        request.slot_label, request.owner = job.slot_label, job.owner
        computing = served.engine_job(request, [Prompt(array("i", tokens))], file.entry.scope)
        computing.answer = StateManaged(job.id, len(tokens), 0)
        self.to_engine(partial(served.engine.add, computing))
        return None

    def _erase(self, job: ManageState) -> StateManaged:
        if job.name:
            self._disk.erase_named(job.name, job.owner)
            return StateManaged(job.id, 0, 0)
        return StateManaged(job.id, self._in_engine(job, self.served.engine.states.erase), 0)

    def _in_engine(self, job: ManageState, action: Callable[[ManageState], T]) -> T:
        """Waiting here bounds how many copies of states a caller can have in memory."""
        done = Future[T]()

        def chore() -> None:
            try:
                done.set_result(action(job))
            except (InvalidRequest, Unusable, MemoryError) as error:
                done.set_exception(error)

        self.to_engine(partial(self.served.engine.add_chore, job.caller, chore))
        return done.result()


def _refusal(job: ManageState, cause: str) -> InvalidRequest:
    return InvalidRequest(f"Cannot {job.action} '{job.name}': {cause}.", param="filename")
