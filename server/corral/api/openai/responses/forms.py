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


def written(value: Any) -> Any:
    """As JSON. Of a form that corral knows, only the known fields that have a value."""
    if isinstance(value, list):
        return [written(each) for each in value]
    if isinstance(value, Other):
        return value.model_dump()
    if not isinstance(value, Body):
        return value
    return {
        field.alias or name: written(given)
        for name, field in type(value).model_fields.items()
        if (given := getattr(value, name)) is not None
    }
