"""The `usage` command."""

import asyncio
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Any

from typer import Option

from corral.cli.arguments import AsJson, Config, Key, Url, settings_from
from corral.cli.client import NoServer, connect, read_json
from corral.cli.output import print_json, print_table
from corral.service.accounts.keys import Keys
from corral.service.accounts.usage import COLUMNS, Counts, UsageBook, UsageQuery

_COUNTS = ("REQUESTS", "PROMPT", "CACHED", "COMPLETION")
_DAY: dict[str, Any] = {"formats": ["%Y-%m-%d"], "metavar": "YYYY-MM-DD"}


class By(StrEnum):
    DAY = "day"
    KEY = "key"
    MODEL = "model"


def usage(
    since: Annotated[datetime | None, Option(help="The first day, in UTC.", **_DAY)] = None,
    until: Annotated[datetime | None, Option(help="The last day.", **_DAY)] = None,
    key: Annotated[str | None, Option(help="Only the key of this name.")] = None,
    model: Annotated[str | None, Option(help="Only this model.")] = None,
    by: Annotated[
        list[By] | None, Option(help="A column to keep apart. Repeat it.", show_default="all three")
    ] = None,
    url: Url = None,
    api_key: Key = None,
    config: Config = None,
    as_json: AsJson = False,
) -> None:
    """With no server running, it reads the home folder."""
    columns = [column for column in COLUMNS if not by or By(column) in by]
    first, last = (day.date() if day else None for day in (since, until))
    query, settings = UsageQuery(first, last, key, model, columns), settings_from(config)
    try:
        with connect(settings, url, api_key, admin=True) as client:
            given = {name: value for name, value in query._asdict().items() if value}
            rows = read_json(client.get("/usage", params=given))["data"]
    except NoServer:
        if url:
            raise
        rows = asyncio.run(UsageBook(settings.home, Keys(settings)).report(query))
    if as_json:
        print_json(rows)
        return
    total = dict.fromkeys(columns, "") | {columns[0]: "total"}
    sums = {name: sum(row[name] for row in rows) for name in Counts._fields}
    lines = (
        [*(row[column] for column in columns), *(f"{row[name]:,}" for name in Counts._fields)]
        for row in (*rows, {**total, **sums})
    )
    print_table(lines, header=[*map(str.upper, columns), *_COUNTS])
