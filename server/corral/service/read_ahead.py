"""Reading the start of a chat's next prompt while the server is idle.

Many templates drop a reply's reasoning from the history. The answer then follows other tokens than
when it was written, so the next turn would have to read all of it again.
"""

import asyncio
import io
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from corral.chat.conversation import Conversation, Message
from corral.chat.template.chat_template import RenderedChat
from corral.errors import CorralError
from corral.pool.instance import Instance
from corral.pool.pool import Pool
from corral.pool.worker import WorkerProcess
from corral.protocol import Accepted, Delta, Generate, Rendered, Sampling
from corral.protocol.background import background_caller
from corral.service.generation import Generation, Update
from corral.text.markers import TAG

_DELAY_SECONDS = 0.1
"""A program that sends its next request within this time pays for no rendering and no step."""
_LEAST_CHARACTERS = 128
"""This is about 32 tokens, and the next turn hardly notices having to read fewer."""


@dataclass(eq=False)
class _Turn:
    """A conversation, and the reply that it is getting."""

    job: Generate
    prompt: str
    conversation: Conversation
    render: Callable[[Conversation], Awaitable[RenderedChat]]

    def __post_init__(self) -> None:
        self._written, self._answer, self._reasoning = io.StringIO(), io.StringIO(), io.StringIO()

    def add(self, delta: Delta, update: Update) -> None:
        self._written.write(delta.text)
        self._answer.write(update.content)
        self._reasoning.write(update.reasoning)

    async def next_prefix(self) -> Rendered | None:
        """The next prompt up to the user's words, if the cache lacks enough of that."""
        if not (answer := self._answer.getvalue()):
            return None
        messages, words = self.conversation.messages, secrets.token_hex(16)
        # A client that has sent reasoning back before will do so again, and most others never do.
        reasoning = self._reasoning.getvalue() if any(each.reasoning for each in messages) else ""
        added = Message("assistant", answer, reasoning=reasoning), Message("user", words)
        chat = await self.render(replace(self.conversation, messages=[*messages, *added]))
        prefix, found, _ = chat.prompt.partition(words)
        cached = self.prompt + self._written.getvalue().replace(TAG, "")
        if not found or cached.startswith(prefix[:-_LEAST_CHARACTERS]):
            return None
        return Rendered(prefix, chat.rendered.media)


class ReadAhead:
    """It reads for the latest chat alone, and gives up as soon as a request wants any model.

    Its job goes straight to the worker, past leases and meters. So it neither loads a model nor
    keeps one loaded, and it counts as nobody's usage.
    """

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._tasks: set[asyncio.Task[None]] = set()

    def follow(
        self,
        generation: Generation,
        instance: Instance,
        conversation: Conversation,
        render: Callable[[Conversation], Awaitable[RenderedChat]],
    ) -> None:
        """Read ahead once the model has ended this reply by itself, with no call."""
        job, workers = generation.replies.job, instance.workers
        assert isinstance(job, Generate)
        (prompt,) = job.prompts
        assert isinstance(prompt, Rendered)
        # Only the replica that writes the reply has the conversation in its cache.
        worker = next((w for w in workers if len(workers) == 1 or w.has_job(job.id)), None)
        is_whole_turn = conversation.add_generation_prompt and not conversation.continue_last
        is_chat = is_whole_turn and job.n == 1 and not generation.context.is_background
        if not (worker and is_chat and job.reasoning and job.cache_scope is not None):
            return
        turn = _Turn(job, prompt.text, conversation, render)

        def see(delta: Delta, update: Update) -> None:
            turn.add(delta, update)
            if update.finish == "eos" and not update.dropped_tokens and not self._is_in_use():
                self._begin(turn, instance, worker)

        generation.when_read = see

    async def stop(self) -> None:
        """Once this returns, the worker has been told to drop the job."""
        self._cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _begin(self, turn: _Turn, instance: Instance, worker: WorkerProcess) -> None:
        self._cancel()
        reading = asyncio.create_task(_read(turn, instance, worker))
        watching = asyncio.create_task(instance.context.notifier.wait_until(self._is_in_use))
        reading.add_done_callback(lambda _: watching.cancel())
        watching.add_done_callback(lambda _: reading.cancel())
        for task in reading, watching:
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def _cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    def _is_in_use(self) -> bool:
        """Other models count too, since they may share the CPU or the GPU."""
        return any(instance.leases.busy for instance in self._pool.instances)


async def _read(turn: _Turn, instance: Instance, worker: WorkerProcess) -> None:
    await asyncio.sleep(_DELAY_SECONDS)
    with suppress(CorralError):  # A prompt that is refused will be refused in the next turn too.
        if (prefix := await turn.next_prefix()) and worker in instance.workers:
            replies = worker.submit(_job_for(prefix, turn.job))
            replies.claim_retry()  # With its retry used up, it restarts no worker that crashes.
            await replies.next(Accepted)
            await replies.last(Delta)


def _job_for(prefix: Rendered, last: Generate) -> Generate:
    return Generate(
        [prefix],
        Sampling(speculative=False),
        max_tokens=0,
        reads_ahead=True,
        caller=background_caller(last.caller),
        cache_scope=last.cache_scope,
        adapters=last.adapters,
        owner=last.owner,
        slot_label=last.slot_label,
    )
