"""The base class of every JSON object that a client sends."""

import logging
from collections.abc import Mapping
from typing import Any, ClassVar, TypeAlias

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, model_validator
from pydantic_core import CoreSchema

from corral.api.core.parsing import fail_fast
from corral.errors import InvalidRequest

_MOST_UNKNOWN_FIELDS = 256

Unsupported: TypeAlias = Mapping[str, tuple[object, ...]]

_log = logging.getLogger(__name__)
_unknown_fields: set[str] = set()


class Body(BaseModel):
    """A JSON object from a client, in which null means the same as leaving a field out."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, extra="allow")

    unsupported: ClassVar[Unsupported] = {}
    """Fields that corral cannot honour, each with the values that ask for nothing."""
    inert: ClassVar[frozenset[str]] = frozenset()
    """Fields of the API that have no bearing on a reply."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        fail_fast(schema := handler(source))
        return schema

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}

    def model_post_init(self, _: Any) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in self.unsupported:
                if value not in self.unsupported[name]:
                    message = f"{name} is not supported by this server. Leave it out."
                    raise InvalidRequest(message, param=name, code="unsupported_parameter")
            elif name not in self.inert:
                _note_unknown(name[:64])


def _note_unknown(name: str) -> None:
    """Routers and newer SDKs add fields of their own, so an unknown one is only logged."""
    if name not in _unknown_fields and len(_unknown_fields) < _MOST_UNKNOWN_FIELDS:
        _unknown_fields.add(name)
        _log.warning("Passing over the unknown request field %r", name)
