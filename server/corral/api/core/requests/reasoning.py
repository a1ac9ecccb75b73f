"""How much to reason and to say, in each of the ways that clients ask for it."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal, TypeAlias

from pydantic import AliasChoices, BeforeValidator, Field

from corral.api.core.body import Body, Unsupported
from corral.chat.conversation import Message, ReasoningRequest
from corral.config.sampling import INT32_MAX
from corral.protocol.values import Effort
from corral.service.presets import VERBOSITY_INSTRUCTIONS

Verbosity: TypeAlias = Literal["low", "medium", "high"]


def with_verbosity(messages: list[Message], verbosity: Verbosity) -> list[Message]:
    """No local model has a setting for verbosity, so a sentence is added to the instructions."""
    if not (sentence := VERBOSITY_INSTRUCTIONS.get(verbosity)):
        return messages
    first, *rest = messages
    if not first.is_instruction:
        return [Message("system", sentence), *messages]
    return [replace(first, content=f"{first.content}\n\n{sentence}"), *rest]


def _read_effort(given: object) -> object:
    effort = given.lower() if isinstance(given, str) else given
    return None if effort in ("", "auto", "default") else effort


GivenEffort = Annotated[Effort | None, BeforeValidator(_read_effort)]
_Budget = Annotated[int, Field(ge=-1, le=INT32_MAX)]
_Summary = Literal["auto", "concise", "detailed", "none"]


class Reasoning(Body):
    """OpenAI's reasoning options, with the fields that OpenRouter adds."""

    unsupported: ClassVar[Unsupported] = {
        "context": ("auto", "all_turns"),
        "experimental": ({},),
        "mode": ("standard",),
    }

    effort: GivenEffort = None
    enabled: bool | None = None
    max_tokens: _Budget | None = None
    exclude: bool = Field(default=False, description="The model reasons, but the reply omits it.")
    summary: _Summary | None = Field(default=None, description="It is the whole reasoning.")
    generate_summary: _Summary | None = None

    @property
    def summarized(self) -> bool:
        return (self.summary or self.generate_summary or "none") != "none"


_NO_REASONING_OPTIONS = Reasoning()
"""All requests share it, because pydantic would copy a plain default for each."""


class ThinkingConfig(Body):
    """Anthropic's thinking options, which DeepSeek and others also take in chat completions."""

    inert = frozenset({"block_binding", "clear_thinking"})

    type: Literal["enabled", "adaptive", "auto", "between_tools", "disabled"] = "enabled"
    budget_tokens: _Budget | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] = Field(
        default="summarized",
        description="`summarized` shows all of the thinking, and the others none.",
    )

    def enables(self, after_a_result: bool) -> bool:
        return after_a_result if self.type == "between_tools" else self.type != "disabled"


def _switch_as(on: dict[str, object], off: dict[str, object]) -> BeforeValidator:
    """Some clients send a plain true or false for an object."""
    return BeforeValidator(lambda given: (on if given else off) if type(given) is bool else given)


class ReasoningOptions(Body):
    """The fields that control reasoning. Every dialect takes all of them."""

    reasoning_effort: GivenEffort = None
    enable_thinking: bool | None = None
    reasoning_budget_tokens: _Budget = Field(
        -1,
        validation_alias=AliasChoices(
            "reasoning_budget_tokens",
            "thinking_budget_tokens",
            "thinking_token_budget",
            "thinking_budget",
            "reasoning_budget",
        ),
    )
    reasoning_budget_message: str = Field(
        "",
        max_length=4096,
        validation_alias=AliasChoices("reasoning_budget_message", "thinking_budget_message"),
    )
    include_reasoning: bool = True
    reasoning: Annotated[Reasoning, _switch_as({"enabled": True}, {"enabled": False})] = Field(
        default_factory=lambda: _NO_REASONING_OPTIONS
    )
    thinking: Annotated[ThinkingConfig | None, _switch_as({}, {"type": "disabled"})] = None
    think: bool | GivenEffort = None

    @property
    def hides_reasoning(self) -> bool:
        return self.reasoning.exclude or not self.include_reasoning or not self.displays_reasoning

    @property
    def displays_reasoning(self) -> bool:
        return self.thinking is None or self.thinking.display == "summarized"

    def asked_reasoning(
        self, *, after_a_result: bool, effort: Effort | None = None
    ) -> ReasoningRequest:
        """Where several fields say the same thing, the first of those below counts."""
        reasoning, config, think = self.reasoning, self.thinking, self.think
        by_type = config.enables(after_a_result) if config else None
        switches = self.enable_thinking, by_type, reasoning.enabled, think
        efforts = effort, self.reasoning_effort, reasoning.effort, think
        by_config = config.budget_tokens if config else None
        budgets = self.reasoning_budget_tokens, by_config, reasoning.max_tokens
        return ReasoningRequest(
            enabled=next((each for each in switches if isinstance(each, bool)), None),
            effort=next((each for each in efforts if isinstance(each, str)), None),
            budget=next((each for each in budgets if isinstance(each, int) and each >= 0), None),
            budget_message=self.reasoning_budget_message,
        )
