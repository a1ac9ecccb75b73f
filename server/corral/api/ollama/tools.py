"""Ollama's tools and calls, which are OpenAI's with small differences."""

from typing import Any

from pydantic import field_validator

from corral.api.openai import tools


class GivenFunction(tools.Function):
    @field_validator("parameters")
    @classmethod
    def _mend_unions(cls, parameters: dict[str, Any]) -> dict[str, Any]:
        """Ollama's Python SDK writes the type of an `int | str` parameter as "integer, string"."""
        properties = parameters.get("properties")
        for schema in properties.values() if isinstance(properties, dict) else ():
            match schema:
                case {"type": str(kinds)} if ", " in kinds:
                    # The SDK's order changes from run to run, which would defeat the cache.
                    schema["type"] = sorted(kinds.split(", "))
        return parameters


class GivenTool(tools.FunctionTool):
    function: GivenFunction


class IndexedFunctionCall(tools.FunctionCall):
    inert = frozenset({"index"})


class EarlierCall(tools.EarlierFunctionCall):
    function: IndexedFunctionCall
