"""What messages in both directions are made of."""

import json
from typing import Literal, TypeAlias, get_args

from msgspec import Struct

Ability: TypeAlias = Literal[
    "chat", "complete", "infill", "see", "hear", "decide", "embed", "rerank", "speak", "transcribe"
]
Adapters: TypeAlias = tuple[tuple[int, float], ...]
"""The LoRA adapters in use, each by its place in `Load.adapters`, with its scale."""
AudioFormat: TypeAlias = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]
CacheType: TypeAlias = Literal[
    "f32", "f16", "bf16", "q8_0", "q4_0", "q4_1", "iq4_nl", "q5_0", "q5_1"
]
Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
FlashAttention: TypeAlias = Literal["auto", "on", "off"]
JobKind: TypeAlias = Literal["completion", "embedding", "rerank", "speech", "transcription"]
Pooling: TypeAlias = Literal["mean", "cls", "last"]
PoolingName: TypeAlias = Pooling | Literal["rank"]
SamplerName: TypeAlias = Literal[
    "penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"
]
"""The samplers, in their default order."""
Text: TypeAlias = str | list[int]
"""A text, or token ids that the client made itself."""

SAMPLE_RATE = 16_000
"""Sound to transcribe is mono at this rate, in 16-bit little-endian samples."""
POSITION_SAMPLES = 320
"""The samples for which Whisper has one position, and which count as one token."""
WINDOW_SECONDS = 30
"""The most sound that a model is given to transcribe at once."""


class Sampling(Struct, frozen=True, omit_defaults=True):
    """How to choose each token. Names and meanings are llama.cpp's."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    typical_p: float = 1.0
    top_n_sigma: float = -1.0
    seed: int = -1
    repeat_penalty: float = 1.0
    repeat_last_n: int | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 64
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    mirostat: int = 0
    mirostat_tau: float = 5.0
    mirostat_eta: float = 0.1
    logit_bias: tuple[tuple[int | str, float], ...] = ()
    ignore_eos: bool = False
    speculative: bool = True
    samplers: tuple[SamplerName, ...] = get_args(SamplerName)

    @property
    def repeatable(self) -> bool:
        """Whether the client has set a seed in order to get the same random draws again."""
        return self.seed != -1 and not self.greedy

    @property
    def greedy(self) -> bool:
        # Dividing by a smaller temperature overflows, and would pick the same token anyway.
        return self.temperature < 1e-6


class Media(Struct):
    """A file of a picture or a sound."""

    kind: Literal["image", "audio"]
    data: bytes
    param: str
    """The request field to blame."""
    url: str = ""
    """The address from which the front has yet to download `data`."""


class Rendered(Struct, tag=True):
    """A chat template's output. Markers that a client wrote are escaped (`text.markers`)."""

    text: str
    media: list[Media] = []
    """What each `MEDIA_PLACE` in the text stands for."""
    boundaries: list[int] = []
    """Where the instructions end and where the messages end, in characters."""


class Sliding(Struct):
    """Generate past the context's end by dropping the oldest tokens after the first `keep`."""

    window: int
    """The most tokens to hold. 0 stands for the context's size."""
    keep: int
    """How many tokens at the start are never dropped. -1 stands for the whole prompt."""
    discard: int
    """How many tokens are dropped at a time. With 0 the worker chooses."""


class Infill(Struct, tag=True):
    """Code to be written between `prefix` and `suffix`, with other files for context."""

    prefix: str
    suffix: str
    files: list[tuple[str, str]] = []
    """The name and the text of each file."""


Prompt: TypeAlias = Rendered | Infill | Text


PARSER_LIMITS = {"verbose_errors": False, "max_items_in_row": 20_000, "step_max_items": 500_000}
"""llguidance's limits, which must be the same when a grammar is checked and when it is used."""


class GrammarPart(Struct, frozen=True):
    kind: Literal["json", "gbnf", "regex"]
    text: str
    definition: str
    """As much of the text as can be enforced, as an entry of llguidance's list of grammars."""


class Grammar(Struct, frozen=True):
    lark: str
    """The grammar in llguidance's dialect of Lark, where `@g0` refers to the first part."""
    parts: tuple[GrammarPart, ...]
    param: str
    """The request field to blame."""
    key: bytes = b""
    """A digest of the grammar, by which a worker finds it already compiled."""
    opening: str = ""
    """What the prompt already holds of the text that the grammar describes."""

    @property
    def definition(self) -> str:
        """The grammar with all its parts, in llguidance's JSON form."""
        start = json.dumps({"lark_grammar": self.lark})
        return f'{{"grammars": [{", ".join([start, *(part.definition for part in self.parts)])}]}}'


class ReasoningRules(Struct, kw_only=True):
    open: str
    close: str
    """Like `open` and `call_heads`, it has its marker tokens tagged (`corral.text.markers.TAG`)."""
    opens_anywhere: bool
    """Whether reasoning may begin in the midst of an answer too."""
    call_heads: list[str]
    """Regular expressions for the start of a tool call, which ends reasoning as well."""
    headers: str
    """A regular expression for a text that is so far only the start of a message's header."""
    opened: bool
    """Whether the prompt ends inside the reasoning."""
    budget: int | None
    closing_words: str
    """The text that the client wants appended to the reasoning when the budget is spent."""
    closing: str
    """What the model itself would write to end its reasoning, white space included."""


class Marker(Struct, frozen=True, array_like=True):
    """A token that has a meaning in a prompt."""

    token: int
    control: bool
    """It is false for a token that the vocabulary treats as text, such as Qwen's `<think>`."""
