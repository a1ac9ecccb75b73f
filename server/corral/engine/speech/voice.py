"""What every kind of model that speaks can do."""

from collections.abc import Iterator
from typing import Protocol

from corral.backends.llama.batch import Floats
from corral.protocol import Speak


class Voice(Protocol):
    rate: int
    names: list[str]
    """The names of the model's speakers, the default first, if they have names."""

    def say(self, text: str, job: Speak) -> Iterator[Floats | None]:
        """Speak a piece of a job. Yield None after each short step, and at last mono samples."""
