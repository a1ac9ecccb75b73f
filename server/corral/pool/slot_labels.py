"""Saving, restoring and erasing a slot's state, when each of several workers has its own labels."""

import asyncio
from collections.abc import Iterable

from msgspec.structs import replace

from corral.pool.replica import Replica
from corral.pool.replies import Replies
from corral.pool.worker import WorkerProcess
from corral.protocol import Generate, ManageState, StateManaged


class SlotLabels:
    def __init__(self, replicas: Iterable[Replica]) -> None:
        self._replicas = replicas
        self._holders: dict[tuple[str, int], Replica] = {}
        """For each owner's label, the replica that last finished a reply with it."""

    def follow(self, replies: Replies, replica: Replica) -> None:
        if isinstance(job := replies.job, Generate):
            label, choices = (job.owner, job.slot_label), replies.open_choices

            def note(_: Replies) -> None:
                if replies.open_choices < choices:
                    self._holders[label] = replica

            replies.when_over.append(note)

    def worker_for(self, job: ManageState) -> WorkerProcess:
        """The worker that answers the client. There must be one."""
        holder = self._holders.get((job.owner, job.slot_label))
        return holder.worker if holder and holder.worker else self._workers[0]

    async def prepare(self, job: ManageState) -> None:
        """Do on the other workers what `job` needs there, before it is submitted."""
        holder = self._holders.get(label := (job.owner, job.slot_label))
        if holder and not holder.worker:  # The others have only older replies with this label.
            del self._holders[label]
            await _manage_on(self._workers, replace(job, action="erase", name=""))
        # Nothing tells which worker the next request for a state will reach, so each restores it.
        if job.action == "restore" or (job.action == "erase" and not job.name):
            await _manage_on([w for w in self._workers if w is not self.worker_for(job)], job)

    @property
    def _workers(self) -> list[WorkerProcess]:
        return [replica.worker for replica in self._replicas if replica.worker]


async def _manage_on(workers: list[WorkerProcess], job: ManageState) -> None:
    """Failures are dropped, since the worker that answers the client meets the same ones."""
    answers = (worker.submit(replace(job)).last(StateManaged) for worker in workers)
    await asyncio.gather(*answers, return_exceptions=True)
