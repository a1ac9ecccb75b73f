"""One batch, from wherever it stands to its end.

From          To           When
validating    in_progress  The journal has all of the file's lines, and some are requests.
validating    failed       None is, the file as a whole is at fault, or the key has no room left.
in_progress   finalizing   Every line has a result. `completed` follows once the files are written.
in_progress   expired      The completion window is over. The unanswered lines are errors.
in_progress   failed       The results are over their limit. The unanswered lines are errors.
cancelling    cancelled    The open lines have been abandoned. The unanswered lines are errors.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress

from corral.api.openai.batches.catalog import Catalog, Entry
from corral.api.openai.batches.database import storage_errors
from corral.api.openai.batches.feeder import Call, Feeder
from corral.api.openai.batches.journal import Journal
from corral.api.openai.batches.results import Progress
from corral.api.openai.batches.shapes import Batch, BatchError, BatchErrors, Ending, File, now
from corral.errors import CorralError, InvalidRequest, TooLarge, Unavailable

MOST_RESULT_BYTES = 10 * 2**30
FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60

_SAVE_SECONDS = 0.25
_UNANSWERED: dict[Ending, tuple[str, str]] = {
    "cancelled": ("batch_cancelled", "The batch was cancelled before this request was answered."),
    "expired": ("batch_expired", "The completion window ended before this request was answered."),
    "failed": (
        "output_too_large",
        f"The results reached the limit, {MOST_RESULT_BYTES >> 30} GiB.",
    ),
}

_log = logging.getLogger(__name__)


class Job:
    def __init__(
        self,
        entry: Entry,
        catalog: Catalog,
        journal: Journal,
        call: Call,
        is_in_the_way: Callable[[], bool],
    ) -> None:
        """`is_in_the_way` says whether a model is waiting for the open lines, to be unloaded."""
        self._entry, self._batch = entry, entry.batch
        self._catalog, self._journal = catalog, journal
        self._feeder = Feeder(journal, call)
        self._is_in_the_way = is_in_the_way
        self._progress = Progress()

    async def run(self) -> None:
        """It waits out a disk that is full or fails. Cancelling it leaves the batch to resume."""
        pause = FIRST_PAUSE_SECONDS
        while not self._batch.ended_at:
            try:
                await self._advance()
            except Unavailable as error:
                with suppress(Unavailable):
                    await self._publish([BatchError(code=error.code, message=error.message)])
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
        counts = self._batch.request_counts
        _log.info("%s %s: %s", self._batch.id, self._batch.status, counts)

    async def _advance(self) -> None:
        self._batch = await self._catalog.batch(self._entry.caller, self._batch.id)
        if self._batch.ended_at:  # Another server ended it, just before this one got the lock.
            return
        if progress := await self._journal.progress():
            self._progress = progress
        elif errors := await self._validate():
            await self._end("failed", errors=errors)
            return
        await self._answer_lines()
        await self._finalize()

    async def _validate(self) -> list[BatchError]:
        """Returns the reasons why the batch cannot run, if it cannot."""
        if not (source := self._catalog.path_of(self._batch.input_file_id)).exists():
            return [BatchError(code="invalid_file", message="The input file has been removed.")]
        try:
            # The results of earlier batches may have filled the key's room since this was queued.
            await self._catalog.check_room(self._entry.caller, 0)
            self._progress = await self._journal.fill(source, self._batch.endpoint)
        except (InvalidRequest, TooLarge) as error:
            return [BatchError(code=error.code, message=error.message)]
        if self._progress.counts.failed < self._progress.counts.total:
            return []
        empty = BatchError(code="empty_file", message="The file has no requests.")
        return await self._journal.first_errors() or [empty]

    async def _answer_lines(self) -> None:
        await self._save()
        if self._early_ending():
            return
        feeding = asyncio.create_task(self._feeder.run())
        try:
            while not (feeding.done() or self._early_ending()):
                await asyncio.wait([feeding], timeout=_SAVE_SECONDS)
                if self._is_in_the_way():
                    self._feeder.make_way()
                await self._save()
        finally:
            feeding.cancel()
            await asyncio.wait([feeding])
            with suppress(Unavailable):  # A server that is stopping keeps what it has.
                await self._feeder.save()
        if not feeding.cancelled():
            feeding.result()

    async def _save(self) -> None:
        self._progress = await self._feeder.save()
        await self._publish([reason] if (reason := self._feeder.waiting_for) else [])

    async def _publish(self, errors: list[BatchError]) -> None:
        """Show the progress in the catalog, and learn from it whether the batch is cancelled."""
        counts = self._progress.counts

        def change(batch: Batch) -> None:
            batch.errors = BatchErrors(data=errors) if errors else None
            if counts.total:
                self._show_progress(batch)
                if batch.status == "validating":
                    batch.enter("in_progress")
                if batch.status == "in_progress" and not self._progress.unanswered:
                    batch.enter("finalizing")

        self._batch = await self._catalog.change(self._entry.caller, self._batch.id, change)

    def _show_progress(self, batch: Batch) -> None:
        progress = self._progress.model_copy(deep=True)
        batch.request_counts, batch.usage = progress.counts, progress.usage
        batch.model = progress.model

    def _early_ending(self) -> Ending | None:
        if self._batch.status == "cancelling":
            return "cancelled"
        if not self._progress.unanswered:
            return None
        if now() >= self._batch.expires_at:
            return "expired"
        return "failed" if self._progress.result_bytes > MOST_RESULT_BYTES else None

    async def _finalize(self) -> None:
        await self._save()
        ending, counts = self._early_ending() or "completed", self._progress.counts
        code, message = _UNANSWERED.get(ending, ("", ""))
        unanswered, files = CorralError(message, code=code), {}
        with storage_errors(), ExitStack() as new_files:
            sizes = {"output": counts.completed, "error": counts.total - counts.completed}
            for kind in filter(sizes.get, sizes):
                new_file = new_files.enter_context(self._catalog.new_file())
                await self._journal.export(
                    new_file.content, errors=kind == "error", unanswered=unanswered
                )
                name, seconds = f"{self._batch.id}_{kind}.jsonl", self._entry.output_seconds
                files[kind] = await asyncio.to_thread(
                    new_file.finish, name, "batch_output", seconds
                )
        # The files are closed first, since a stop during the commit must not remove them.
        errors = [BatchError(code=code, message=message)] if ending == "failed" else []
        await self._end(ending, errors, **files)

    async def _end(
        self,
        ending: Ending,
        errors: list[BatchError],
        output: File | None = None,
        error: File | None = None,
    ) -> None:
        def change(batch: Batch) -> None:
            self._show_progress(batch)
            batch.request_counts.failed += self._progress.unanswered
            batch.output_file_id = output.id if output else None
            batch.error_file_id = error.id if error else None
            batch.errors = BatchErrors(data=errors) if errors else None
            batch.enter("cancelled" if batch.status == "cancelling" else ending)

        files = [file for file in (output, error) if file]
        try:
            self._batch = await self._catalog.change(
                self._entry.caller, self._batch.id, change, files
            )
        except Unavailable:
            for file in files:  # The next attempt writes them again, and needs their room.
                self._catalog.path_of(file.id).unlink()
            raise
