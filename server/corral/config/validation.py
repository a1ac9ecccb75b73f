"""Turning a mistake in data into one message for the person who wrote it."""

from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any

from corral.config.peers import hint_for_key


def hint_for_unknown(
    key: str, known: Collection[str], of_server: Collection[str], of_models: Collection[str]
) -> str:
    """What to do about a key of a table that takes only the settings in `known`."""
    if key in of_server:
        return "It is the server's, so it goes at the top of the file, above every table."
    if key in of_models:
        return "It is a model's, so it goes in a table such as [models.chat]."
    return hint_for_key(key, known) or f"The settings are: {', '.join(known)}."


def first_problem(errors: Sequence[Mapping[str, Any]], data: object) -> tuple[str, str]:
    """The path of the first faulty field in `data`, and what is wrong with it."""
    located = [(_path(error, data), error) for error in errors]
    first = located[0][0]
    # A union fails once for each form. The form with the deepest error is likely the intended one.
    rivals = [(path, error) for path, error in located if path[: len(first)] == first]
    # A list that is only too long had items of the right form, however far another form got.
    rivals = [rival for rival in rivals if rival[1]["type"] == "too_long"] or rivals
    path, error = max(rivals, key=lambda rival: (len(rival[0]), not _is_type_error(rival[1])))
    message = error["msg"].removeprefix("Value error, ")
    if _is_type_error(error):
        forms = (e["msg"].removeprefix("Input should be ") for p, e in rivals if p == path)
        message = "Input should be " + " or ".join(dict.fromkeys(forms))
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return name.removeprefix("."), message


def _is_type_error(error: Mapping[str, Any]) -> bool:
    return bool(error["type"].endswith("_type"))


def _path(error: Mapping[str, Any], data: object) -> list[str | int]:
    """The error's location, less the labels that pydantic adds for the forms of a union."""
    missing = error["loc"][-1:] if error["type"] == "missing" else ()
    path = []
    for part in error["loc"][: len(error["loc"]) - len(missing)]:
        if isinstance(data, dict | list) and part in _keys(data):
            data = data[part]
            path.append(part)
    return [*path, *missing]


def _keys(data: dict[Any, Any] | list[Any]) -> Container[object]:
    return data if isinstance(data, dict) else range(len(data))
