"""The fields that requests for chat and text completions share."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, Field, model_validator

from corral.api.core.body import Body, Unsupported
from corral.api.core.parsing import measure, parse
from corral.api.core.requests.tools import ResponseFormat, Schema
from corral.chat.conversation import Conversation, OutputFormat
from corral.config.overflow import OverflowOptions
from corral.config.sampling import INT32_MAX, SamplingOptions
from corral.errors import InvalidRequest
from corral.protocol.values import Infill, Text
from corral.service import GenerationRequest

_MOST_PREDICTED_CHARACTERS = 2**18
"""Every step searches a prediction, so it is cut. That changes only the speed of a reply."""
_LONGEST_SCHEMA_STRING = 2**17
"""JSON inside a string is not measured with the body, so only a little of it is allowed."""
SPELLINGS = {
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choices",
    "guided_grammar": "grammar",
    "structured_outputs": None,
    "ebnf": "grammar",
    "random_seed": "seed",
}
"""Field names of vLLM, SGLang and Mistral, each with corral's, or None if it holds several."""
_STRUCTURED = {"json": "json_schema", "regex": "regex", "choice": "choices", "grammar": "grammar"}

StopString = Annotated[str, Field(max_length=1024)]
Stops = StopString | Annotated[list[StopString], Field(max_length=64)]
CacheSalt = Annotated[
    str,
    Field(max_length=1024, description="Only requests with the same salt share cached prefixes."),
]
TopLogprobs = Annotated[int, Field(ge=0, le=100)]


class AdapterScale(Body):
    inert = frozenset({"name", "path", "task_name", "prompt_prefix"})

    id: int
    scale: float = Field(1.0, ge=-100, le=100)


class PredictedText(Body):
    type: Literal["text"]
    text: str


class Prediction(Body):
    type: Literal["content"]
    content: str | list[PredictedText]

    @property
    def text(self) -> str:
        parts = self.content
        whole = parts if isinstance(parts, str) else "".join(part.text for part in parts)
        return whole[:_MOST_PREDICTED_CHARACTERS]


class StreamOptions(Body):
    inert = frozenset({"include_obfuscation"})

    include_usage: bool = False


_NO_STREAM_OPTIONS = StreamOptions()
"""All requests share it, because pydantic would copy a plain default for each."""


def stop_strings(given: Stops) -> tuple[str, ...]:
    return tuple(filter(None, [given] if isinstance(given, str) else given))


def _structured_outputs(given: object) -> Iterator[tuple[str, object]]:
    if not isinstance(given, dict):
        raise InvalidRequest("structured_outputs must be an object.", param="structured_outputs")
    for name, value in given.items():
        if name in _STRUCTURED and value is not None:
            yield _STRUCTURED[name], value
        elif name == "json_object" and value:
            yield "json_schema", {"type": "object"}
        elif value:
            param = f"structured_outputs.{name[:64]}"
            message = f"{param} is not supported by this server. Leave it out."
            raise InvalidRequest(message, param=param, code="unsupported_parameter")


def _decoded(schema: object, param: str) -> object:
    """vLLM also takes a schema as a string of JSON."""
    if not isinstance(schema, str):
        return schema
    if len(schema) > _LONGEST_SCHEMA_STRING:
        raise InvalidRequest(f"{param} is too long for a string. Send an object.", param=param)
    text = bytearray(schema.encode())
    return parse(text, measure(text))


class GenerationBody(Body, SamplingOptions, OverflowOptions):
    unsupported: ClassVar[Unsupported] = {
        # llama-server's
        "adaptive_target": (-1,),
        "dynatemp_range": (0,),
        "echo": (False,),
        "grammar_lazy": (False,),
        "grammar_triggers": ([],),
        "min_keep": (0, 1),
        "n_indent": (0,),
        "n_probs": (0,),
        "post_sampling_probs": (False,),
        "t_max_predict_ms": (-1, 0),
        "tfs_z": (1,),
        # vLLM's
        "allowed_token_ids": (),
        "bad_words": ([],),
        "include_stop_str_in_output": (False,),
        "prompt_logprobs": (),
        "truncate_prompt_tokens": (),
        "use_beam_search": (False,),
        "guided_whitespace_pattern": (),
        "structural_tag": (),
        "min_tokens": (0,),
        "stop_token_ids": ([],),
    }
    inert = frozenset({"user", "max_tokens", "n_predict"})

    model: str | None = Field(None, description="Left out, it is the first that can do the job.")
    max_tokens: int | None = Field(
        None,
        ge=-1,
        le=INT32_MAX,
        validation_alias=AliasChoices(
            "max_completion_tokens",
            "max_tokens",
            "n_predict",
            "max_output_tokens",
            "max_new_tokens",
        ),
        description="Also `max_tokens`. -1 is no limit; 0 only fills the cache.",
    )
    n: int = Field(1, ge=1, le=128, validation_alias=AliasChoices("n", "n_cmpl"))
    stop: Stops = Field(
        default_factory=list, validation_alias=AliasChoices("stop", "stop_sequences")
    )
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=lambda: _NO_STREAM_OPTIONS)
    cache_prompt: bool = Field(True, description="false computes the prompt afresh.")
    cache_salt: CacheSalt = ""
    lora: list[AdapterScale] | None = Field(None, description="Adapters that it omits are off.")
    id_slot: int = Field(-1, ge=-1, le=255, description="The label for `POST /slots/{id_slot}`.")
    prediction: Prediction | None = Field(
        None, description="Speeds up a reply that is much like it."
    )
    return_tokens: bool = Field(False, description="Adds the generated token ids to each choice.")
    response_format: ResponseFormat | None = None
    json_schema: Schema | None = Field(None, description="The same as a `response_format`.")
    grammar: str = Field("", description="GBNF, or llguidance's Lark.")
    regex: str = Field("", description="The whole answer must match it.")
    choices: Annotated[list[str], Field(min_length=1, max_length=10_000)] | None = Field(
        None, description="The answer must be one of these."
    )

    @model_validator(mode="before")
    @classmethod
    def _take_other_spellings(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.keys().isdisjoint(SPELLINGS):
            return data
        given = dict(data)
        for spelling, name in SPELLINGS.items():
            if (value := given.pop(spelling, None)) is None:
                continue
            for field, meant in [(name, value)] if name else _structured_outputs(value):
                if given.get(field) not in (None, "", meant):
                    message = f"{field} and {spelling} mean the same, and differ. Give one."
                    raise InvalidRequest(message, param=spelling)
                given[field] = _decoded(meant, spelling) if field == "json_schema" else meant
        return given

    def output(self) -> OutputFormat | None:
        schema = self.json_schema
        asked = [
            self.response_format.output() if self.response_format else None,
            None if schema is None else OutputFormat("json", schema, "json_schema"),
            OutputFormat("gbnf", self.grammar, "grammar") if self.grammar else None,
            OutputFormat("regex", self.regex, "regex") if self.regex else None,
            OutputFormat("choice", self.choices, "choices") if self.choices else None,
        ]
        first, second, *_ = *filter(None, asked), None, None
        if first and second:
            message = f"{first.param} and {second.param} cannot both be enforced. Give one."
            raise InvalidRequest(message, param=second.param)
        return first

    def request(self, prompt: Conversation | Infill | list[Text], **more: Any) -> GenerationRequest:
        """`more` are the request's fields that each route reads in its own way, like `logprobs`."""
        return GenerationRequest(
            model=self.model,
            prompt=prompt,
            sampling=self,
            output=self.output(),
            n=self.n,
            max_tokens=self.max_tokens if "max_tokens" in self.model_fields_set else None,
            stop=stop_strings(self.stop),
            cache_scope=self.cache_salt if self.cache_prompt else None,
            overflow=self,
            lora=None if self.lora is None else [(each.id, each.scale) for each in self.lora],
            slot_label=max(self.id_slot, 0),
            prediction=self.prediction.text if self.prediction else "",
            **more,
        )
