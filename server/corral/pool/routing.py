"""Choosing the worker for a job: the one that holds its prefix, or else the least busy."""

from collections.abc import Mapping, Sequence
from itertools import count
from weakref import WeakKeyDictionary

from corral.pool.prefix_history import HashedPrompt, Match, PrefixHistory
from corral.pool.replies import Replies
from corral.pool.worker import WorkerProcess
from corral.protocol import AnyJob
from corral.protocol.background import is_background

_VALUABLE_CHARACTERS = 1024
"""A shorter shared start, such as a template's own, is not worth a place on a busier worker."""
_SPARE_SEQUENCES = 4
"""A worker is overloaded once it has this many more than twice the idlest one's sequences."""


class Router:
    def __init__(self) -> None:
        self._histories = WeakKeyDictionary[WorkerProcess, PrefixHistory]()
        self._last_turns = WeakKeyDictionary[WorkerProcess, int]()
        self._turns = count(1)

    def submit(
        self, job: AnyJob, workers: Sequence[WorkerProcess]
    ) -> tuple[WorkerProcess, Replies]:
        prompt, loads = HashedPrompt(job), {w: _load_ahead_of(job, w) for w in workers}
        # Workers that are equally busy take turns, so that new conversations are spread evenly.
        by_load = sorted(
            workers, key=lambda w: (loads[w], w.open_sequences, self._last_turns.get(w, 0))
        )
        matches = {w: self._histories.setdefault(w, PrefixHistory()).match(prompt) for w in by_load}
        idlest = by_load[0]
        holder = max(by_load, key=lambda w: (matches[w].block.end, _continues(matches[w], w)))
        gain = matches[holder].block.end - matches[idlest].block.end
        is_worth_it = _continues(matches[holder], holder) or gain >= _VALUABLE_CHARACTERS
        chosen = holder if is_worth_it and not _is_overloaded(holder, idlest, loads) else idlest
        if not _continues(matches[chosen], chosen):
            self._last_turns[chosen] = next(self._turns)
        replies = chosen.submit(job)
        self._histories[chosen].record(prompt, job)
        return chosen, replies


def _continues(match: Match, worker: WorkerProcess) -> bool:
    """A conversation's next turn repeats the whole prompt of a job that is over."""
    return match.ended_job is not None and not worker.has_job(match.ended_job)


def _load_ahead_of(job: AnyJob, worker: WorkerProcess) -> int:
    """A batch's lines give way to an interactive job, so they are no load to it."""
    return worker.open_sequences if is_background(job.caller) else worker.interactive_sequences


def _is_overloaded(
    worker: WorkerProcess, idlest: WorkerProcess, loads: Mapping[WorkerProcess, int]
) -> bool:
    own, least = loads[worker], loads[idlest]
    must_queue = own >= worker.facts.parallel and least < idlest.facts.parallel
    return must_queue or own >= 2 * least + _SPARE_SEQUENCES
