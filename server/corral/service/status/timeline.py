"""Where a request's time went."""

from dataclasses import dataclass
from typing import NamedTuple, Self


class Phases(NamedTuple):
    """The parts of the time from a request's arrival until its model had finished."""

    load_ms: float
    queue_ms: float
    """All waiting but that for the model to load. Uploading and rendering count as waiting too."""
    prompt_ms: float
    generation_ms: float

    @classmethod
    def of(cls, total_ms: float, load_ms: float, prompt_ms: float, generation_ms: float) -> Self:
        queue_ms = max(total_ms - load_ms - prompt_ms - generation_ms, 0.0)
        return cls(load_ms, queue_ms, prompt_ms, generation_ms)


@dataclass(slots=True)
class Timeline:
    """What is known so far. Each moment is in milliseconds since the request's arrival."""

    load_ms: float = 0.0
    """How long it has waited for models to load."""
    accepted_at: float | None = None
    first_token_at: float | None = None
    final: Phases | None = None
    """The phases of its last job to finish."""

    def phases(self, now: float) -> Phases:
        """Only a finished choice tells how long it was queued in its worker.

        For other work, that time counts toward the prompt.
        """
        if self.final:
            return self.final
        first_token = self.first_token_at or now
        prompt_ms = first_token - (self.accepted_at or first_token)
        return Phases.of(now, self.load_ms, prompt_ms, now - first_token)
