"""The defaults that a model's table gives to requests, beside those for sampling and overflow."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

from corral.config.sampling import INT32_MAX
from corral.config.values import lower_case
from corral.protocol import Effort

_StopString = Annotated[str, Field(min_length=1, max_length=1024)]


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


class PresetSettings(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    system: str = ""
    enable_thinking: bool | None = None
    reasoning_effort: Annotated[Effort, BeforeValidator(lower_case)] | None = None
    max_tokens: int | None = Field(None, ge=-1, le=INT32_MAX)
    stop: Annotated[list[_StopString], BeforeValidator(_as_list)] = Field([], max_length=64)
    chat_template_kwargs: dict[str, JsonValue] = {}
