"""Walking a JSON schema."""

from collections.abc import Callable, Mapping
from typing import Any

_ONE = {"items", "additionalItems", "additionalProperties", "contains", "not", "if", "then", "else"}
_SEVERAL = {"anyOf", "oneOf", "allOf", "prefixItems", "items"}
_NAMED = {"properties", "patternProperties", "$defs", "definitions"}

APPLICATORS = (_ONE | _SEVERAL | _NAMED) - {"$defs", "definitions"}
"""The keywords that apply other schemas."""


def rewrite(schema: Any, change: Callable[[dict[str, Any]], None]) -> Any:
    """A copy in which `change` has been applied to every subschema, and to no mere value."""
    if not isinstance(schema, Mapping):
        return schema
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _NAMED and isinstance(value, Mapping):
            copy[keyword] = {name: rewrite(each, change) for name, each in value.items()}
        elif keyword in _SEVERAL and isinstance(value, list):
            copy[keyword] = [rewrite(each, change) for each in value]
        elif keyword in _ONE:
            copy[keyword] = rewrite(value, change)
    change(copy)
    return copy
