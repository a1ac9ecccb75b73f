"""What the front must know of a model to ask it typed questions."""

from msgspec import Struct


class Deciding(Struct, kw_only=True):
    labels: dict[str, int] = {}
    """The token of each answer that the model can give in one, such as `A`, in order."""
    kind: str | None = None
    """The file's `decision.type`. None for a model that was not trained to decide."""
    template: str = ""
    temperatures: dict[str, float] = {}
