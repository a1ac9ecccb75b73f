"""Writing the objects of a request back as JSON, to store them or to repeat them in a reply."""

from typing import Any

from corral.api.core import Body
from corral.api.core.requests.parts import Other

Object = dict[str, Any]


def as_json(value: Any) -> Any:
    """The value as plain JSON data. A known form keeps only its known fields that are set."""
    if isinstance(value, list):
        return [as_json(each) for each in value]
    if isinstance(value, Other):
        return value.model_dump()
    if not isinstance(value, Body):
        return value
    return {
        field.alias or name: as_json(given)
        for name, field in type(value).model_fields.items()
        if (given := getattr(value, name)) is not None
    }
