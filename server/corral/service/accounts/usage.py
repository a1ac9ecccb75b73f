"""Tokens by key, model and day."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Collection
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias, get_args

from corral.config.access import UNNAMED
from corral.errors import Unavailable
from corral.service.accounts.keys import Keys
from corral.service.accounts.usage_file import Counts as Counts
from corral.service.accounts.usage_file import UsageFile, UsageKey

Column: TypeAlias = Literal["day", "key", "model"]
COLUMNS: tuple[Column, ...] = get_args(Column)

_WRITE_DELAY_SECONDS = 1

_log = logging.getLogger(__name__)


class UsageQuery(NamedTuple):
    since: date | None = None
    until: date | None = None
    key: str | None = None
    model: str | None = None
    by: Collection[Column] = COLUMNS


class UsageBook:
    """Counts gather in memory and are written together, so that no request waits for the disk."""

    def __init__(self, home: Path, keys: Keys) -> None:
        self.since_start: defaultdict[tuple[str, str, str], Counts] = defaultdict(Counts)
        """This server's own counts, by caller, the name that its key then had, and model."""
        self._file, self._keys = UsageFile(home), keys
        self._unwritten: defaultdict[UsageKey, Counts] = defaultdict(Counts)
        self._writing = asyncio.Lock()
        self._writer: asyncio.Task[None] | None = None
        self._failure = ""

    def add(self, caller: str, model: str, counts: Counts) -> None:
        name = self._keys.last_name_of(caller)
        # A position in the plain list is not stored, since another key may have it later.
        stored_name = None if name.isdigit() else name
        self._keep(UsageKey(str(datetime.now(UTC).date()), caller, model, stored_name), counts)
        self.since_start[caller, name, model] = self.since_start[caller, name, model].plus(counts)
        if not self._writer or self._writer.done():
            self._writer = asyncio.create_task(self._write_soon())

    async def report(self, query: UsageQuery) -> list[dict[str, str | int]]:
        """A row for each value of the columns in `query.by`, in order."""
        await self._write()
        return await asyncio.to_thread(self._sum_up, query)

    def _sum_up(self, query: UsageQuery) -> list[dict[str, str | int]]:
        days = query.since or date.min, query.until or date.max
        sums: defaultdict[tuple[tuple[str, str], ...], Counts] = defaultdict(Counts)
        for account, counts in self._file.read(*days):
            key = self._keys.find(account.caller)
            name = key.name if key else account.name or UNNAMED
            if query.key in (None, name) and query.model in (None, account.model):
                values = zip(COLUMNS, (account.day, name, account.model), strict=True)
                group = tuple((column, value) for column, value in values if column in query.by)
                sums[group] = sums[group].plus(counts)
        return [dict(group) | sums[group]._asdict() for group in sorted(sums)]

    async def flush(self) -> None:
        """Write what is counted. A failure is logged once, and the counts are kept for later."""
        try:
            await self._write()
            self._failure = ""
        except Unavailable as error:
            if error.message != self._failure:
                _log.error("Usage is not being saved in %s. %s", self._file.path, error.message)
            self._failure = error.message

    async def _write_soon(self) -> None:
        while self._unwritten:
            await asyncio.sleep(_WRITE_DELAY_SECONDS)
            await self.flush()
            if self._failure:  # The next count brings another attempt.
                return

    async def _write(self) -> None:
        # The thread goes on if a reader leaves, and its outcome must still be dealt with.
        await asyncio.shield(self._move_to_file())

    async def _move_to_file(self) -> None:
        async with self._writing:
            rows, self._unwritten = list(self._unwritten.items()), defaultdict(Counts)
            try:
                if rows:
                    await asyncio.to_thread(self._file.add, rows)
            except Unavailable:
                for row in rows:
                    self._keep(*row)
                raise

    def _keep(self, account: UsageKey, counts: Counts) -> None:
        self._unwritten[account] = self._unwritten[account].plus(counts)
