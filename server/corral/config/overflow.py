"""What happens when the context is full, as requests and config files set it."""

from pydantic import BaseModel, ConfigDict, Field

from corral.protocol import Sliding

_SINK_TOKENS = 4


class OverflowOptions(BaseModel):
    """A setting that is left out keeps the model's."""

    model_config = ConfigDict(strict=True)

    ctx_shift: bool | None = Field(None, description="Drops old tokens when the context is full.")
    n_keep: int | None = Field(None, ge=-1, le=2**24, description="-1 keeps the whole prompt.")
    n_discard: int | None = Field(None, ge=0, le=2**24, description="0 is half of the rest.")
    kv_window: int | None = Field(None, ge=0, le=2**24, description="The most tokens attended to.")
    kv_sink: int | None = Field(None, ge=0, le=2**24, description="The first, which always stay.")

    def sliding(self, defaults: "OverflowOptions") -> Sliding | None:
        given = {name: getattr(self, name) for name in OverflowOptions.model_fields}
        merged = {name: getattr(defaults, name) if v is None else v for name, v in given.items()}
        if window := merged["kv_window"]:
            return Sliding(
                window, _SINK_TOKENS if merged["kv_sink"] is None else merged["kv_sink"], 0
            )
        if merged["ctx_shift"]:
            return Sliding(0, merged["n_keep"] or 0, merged["n_discard"] or 0)
        return None
