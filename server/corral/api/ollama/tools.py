"""Ollama's tools, which are OpenAI's as Go's structs and Ollama's SDKs write them."""

from typing import Annotated, Any

from pydantic import AfterValidator, model_validator

from corral.api.core import Body
from corral.api.core.requests import tools


class GoBody(Body):
    """Go has no null for a string, so its clients send an empty one for what is absent."""

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_strings(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value != ""}


_UNSET: dict[str, tuple[object, ...]] = {
    "type": (None, "", [], [""]),
    "description": (None, ""),
    **dict.fromkeys(("enum", "anyOf", "required"), (None, [])),
    **dict.fromkeys(("properties", "items", "$defs"), (None,)),
}
"""What Go's structs write for the keywords of a schema that were not set."""


def _mended(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    mended = {name: value for name, value in schema.items() if value not in _UNSET.get(name, ())}
    for name, value in mended.items():
        match name, value:
            case "type", str() if ", " in value:
                # Ollama's Python SDK writes `int | str` as "integer, string". Its order changes
                # from run to run, which would defeat the cache.
                mended[name] = sorted(value.split(", "))
            case "properties" | "$defs", dict():
                mended[name] = {key: _mended(each) for key, each in value.items()}
            case "anyOf", list():
                mended[name] = list(map(_mended, value))
            case "items", _:
                mended[name] = _mended(value)
    return mended


class GivenFunction(tools.Function):
    parameters: Annotated[dict[str, Any], AfterValidator(_mended)] = {}


class GivenTool(tools.FunctionTool, GoBody):
    function: GivenFunction
