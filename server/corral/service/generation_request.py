"""A request for text, and the worker's job that it becomes."""

from collections.abc import Sequence

from corral.chat.conversation import Conversation, OutputFormat
from corral.config.overflow import OverflowOptions
from corral.config.sampling import SamplingOptions
from corral.errors import InvalidRequest
from corral.pool.model import ServedModel
from corral.pool.replies import SCORE_BYTES
from corral.protocol import Generate, GenerateOptions, Infill, Prompt, Rendered, Text
from corral.service.memory import MOST_REPLY_BYTES

MOST_CHOICES = 2048
MOST_ECHOED = 2**21
"""The most characters or token ids that all of a request's choices may echo."""
MOST_SCORES = MOST_REPLY_BYTES // SCORE_BYTES

_NO_OVERFLOW_OPTIONS = OverflowOptions()


class GenerationRequest(GenerateOptions, kw_only=True):
    """A request for text. It adds the fields whose meaning depends on the model.

    A `max_tokens` of None and an empty `stop` leave the model's defaults. -1 tokens is no limit.
    """

    model: str | None
    prompt: Conversation | Infill | list[Text] | list[Rendered]
    sampling: SamplingOptions
    output: OutputFormat | None = None
    overflow: OverflowOptions = _NO_OVERFLOW_OPTIONS
    lora: Sequence[tuple[int, float]] | None = None
    """Adapters by id and scale. None leaves those of the model's name."""
    hides_reasoning: bool = False
    """Whether the reply leaves out the model's reasoning."""
    default_max_tokens: int | None = None
    """The dialect's limit, for when neither the request nor the model has a `max_tokens`."""
    room: int | None = None
    """A further limit on the reply's tokens, which holds whatever `max_tokens` comes to."""

    def job(self, model: ServedModel, prompts: list[Prompt]) -> Generate:
        # A scored prompt and one with media cannot slide, so the model's default does not apply.
        scored = self.echo and self.logprobs is not None
        fixed = scored or any(isinstance(each, Rendered) and each.media for each in prompts)
        options = {name: getattr(self, name) for name in GenerateOptions.__struct_fields__}
        options["max_tokens"] = self._limit(model.settings.max_tokens)
        options["stop"] = self.stop or tuple(model.settings.stop)
        return Generate(
            prompts=prompts,
            sampling=self.sampling.over(model.sampling),
            adapters=model.adapters if self.lora is None else model.adapter_set(self.lora),
            sliding=self.overflow.sliding(_NO_OVERFLOW_OPTIONS if fixed else model.settings),
            **options,
        )

    def _limit(self, of_model: int | None) -> int | None:
        choices = self.max_tokens, of_model, self.default_max_tokens
        chosen = next((each for each in choices if each is not None), None)
        return min(
            (each for each in (chosen, self.room) if each is not None and each >= 0), default=None
        )


def check_choices(job: Generate) -> None:
    if len(job.prompts) * job.n > MOST_CHOICES:
        raise InvalidRequest(
            f"{len(job.prompts)} prompts times n of {job.n} is over the limit of "
            f"{MOST_CHOICES} choices in one request.",
            param="n",
        )
    if job.echo:
        length = sum(len(each) for each in job.prompts if isinstance(each, str | list))
        if length * job.n > MOST_ECHOED:
            raise InvalidRequest(
                f"{length} characters or token ids times n of {job.n} is over the limit of "
                f"{MOST_ECHOED} that one request may echo.",
                param="echo",
            )


def check_scores(job: Generate, prompt_tokens: int) -> None:
    """A prompt's scores all arrive at once, too late to be counted as a reply's are."""
    echoed = prompt_tokens * job.n if job.echo and job.logprobs is not None else 0
    if (scores := echoed * (1 + (job.logprobs or 0))) > MOST_SCORES:
        raise InvalidRequest(
            f"{echoed} echoed tokens with logprobs of {job.logprobs} make {scores} log "
            f"probabilities, which is over the limit of {MOST_SCORES} in one reply.",
            param="logprobs",
        )
