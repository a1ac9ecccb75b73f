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
    """A choice copies its prompt and has its own samplers, so each is made only when it is due."""

    request: Generate
    scope: str
    unqueued: deque[Prompt]
    """The prompt of each choice that has not been given to the scheduler yet."""
    choices: Iterator[Choice]
    """An iterator that makes those choices, in the same order."""
    answer: AnyEvent | None = None
    """An event to send in place of the deltas, when the job's one choice finishes."""
    sequences: set[Sequence] = field(default_factory=set)
    """The job's sequences that the scheduler has."""

    def unqueued_activities(self) -> list[Activity]:
        job = self.request.id
        return [
            Activity(job=job, kind="completion", state="queued", prompt_tokens=len(prompt.tokens))
            for prompt in self.unqueued
        ]
