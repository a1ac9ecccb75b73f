"""Reading objects that come in several forms, and writing them back."""

from collections.abc import Callable
from typing import Any

from pydantic import Discriminator

from corral.api.core import Body
from corral.api.core.requests.parts import Other

Object = dict[str, Any]


def told_apart_by(form_of: Callable[[Object], str], expected: str) -> Discriminator:
    """`form_of` gives an object's tag. The message for one without a known tag is `expected`."""
    return Discriminator(
        lambda given: form_of(given) if isinstance(given, dict) else None,
        custom_error_type="unknown_form",
        custom_error_message=expected,
    )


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
