"""What the front must know of a model to ask it typed questions."""

from msgspec import Struct


class Deciding(Struct, kw_only=True):
    labels: dict[str, int] = {}
    """Each answer that is a single token, such as `A`, with that token, in order."""
    kind: str | None = None
    """The file's `decision.type`. It is None for a model that was not trained to decide."""
    template: str = ""
    temperatures: dict[str, float] = {}
