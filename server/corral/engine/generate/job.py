"""A `Generate` job as the engine holds it."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from corral.engine.generate.choice import Choice
from corral.engine.generate.prompt import Prompt
from corral.engine.sequence import Sequence
from corral.protocol import Activity, AnyEvent, Generate


@dataclass(eq=False)
class GenerationJob:
    """Each choice has its own copy of a prompt and its own samplers, so it is made only to run."""

    request: Generate
    scope: str
    held: deque[Prompt]
    """The prompt of each choice that has not been given to the scheduler yet."""
    choices: Iterator[Choice]
    """Makes those choices, in the same order."""
    answer: AnyEvent | None = None
    """If it is set, it takes the place of the job's deltas when its one choice ends."""
    sequences: set[Sequence] = field(default_factory=set)
    """Those that the scheduler has."""

    def held_activities(self) -> list[Activity]:
        job = self.request.id
        return [
            Activity(job=job, kind="completion", state="queued", prompt_tokens=len(prompt.tokens))
            for prompt in self.held
        ]
