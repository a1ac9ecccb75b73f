"""Lengths of time as people write them: seconds, or the likes of `90s`, `1h30m` and `7d`."""

import math
import re
from typing import Annotated

from pydantic import PlainValidator

_UNIT_SECONDS = {
    "ns": 1e-9,
    "us": 1e-6,
    "µs": 1e-6,
    "ms": 1e-3,
    "s": 1,
    "m": 60,
    "h": 3600,
    "d": 86_400,
}
_NUMBER = r"(?:\d{1,30}(?:\.\d{0,30})?|\.\d{1,30})"
_PART = re.compile(rf"({_NUMBER})({'|'.join(_UNIT_SECONDS)})")
_DURATION = re.compile(rf"[+-]?(?:(?P<bare>{_NUMBER})|(?:{_PART.pattern}){{1,8}})")
_CENTURY_SECONDS = 100 * 365 * 24 * 3600


def _seconds(given: object) -> float:
    # Only NaN differs from itself. math.isnan would overflow on a huge integer.
    if isinstance(given, int | float) and not isinstance(given, bool) and given == given:
        seconds = given
    elif isinstance(given, str) and (match := _DURATION.fullmatch(given.strip())):
        parts = (float(amount) * _UNIT_SECONDS[unit] for amount, unit in _PART.findall(given))
        seconds = float(match["bare"] or sum(parts)) * (-1 if "-" in given else 1)
    else:
        raise ValueError('Write a number of seconds, or a duration such as "5m" or "1h30m"')
    return float(seconds) if 0 <= seconds < _CENTURY_SECONDS else math.inf


Duration = Annotated[float, PlainValidator(_seconds, json_schema_input_type=float | str)]
"""A number of seconds. A negative one means for ever, and becomes infinity."""


def _retention(given: object) -> float:
    # Whoever writes a bare 90 likely means days, and would lose all that is stored.
    if 0 < (seconds := _seconds(given)) < _UNIT_SECONDS["h"] and str(given).strip()[-1].isdigit():
        raise ValueError(f'Write a unit, as in "{seconds:g}d" or "{seconds:g}s"')
    return seconds


Retention = Annotated[float, PlainValidator(_retention, json_schema_input_type=float | str)]
"""A `Duration` after which data is erased."""
