"""The messages between the front and a worker, and their framing.

The front sends `Load` once, and the worker answers `Ready` or `LoadFailed`. After that a
job for the engine is answered by `Accepted`, and then by `Delta`s until every choice has ended
or by one result. Any other job gets its result at once. `Failed` may end any job at any point.
"""

from collections.abc import Sequence
from typing import Generic, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Struct

from corral.errors import CorralError, InvalidRequest

Ability: TypeAlias = Literal["chat", "complete", "infill", "embed", "rerank"]
Pooling: TypeAlias = Literal["mean", "cls", "last"]
SamplerName: TypeAlias = Literal[
    "penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"
]
Text: TypeAlias = str | list[int]
"""Words, or token ids that the client made itself."""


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
    samplers: tuple[SamplerName, ...] = (
        "penalties",
        "dry",
        "top_n_sigma",
        "top_k",
        "typ_p",
        "top_p",
        "min_p",
        "xtc",
        "temperature",
    )

    @property
    def greedy(self) -> bool:
        # Dividing by a smaller temperature overflows, and would pick the same token anyway.
        return self.temperature < 1e-6


class Rendered(Struct, tag=True):
    """A chat template's output, with the markers that a client wrote escaped (`corral.markers`)."""

    text: str


class Infill(Struct, tag=True):
    """Code to be written between `prefix` and `suffix`, with other files for context."""

    prefix: str
    suffix: str
    files: list[tuple[str, str]] = []
    """Each a name and a text."""


Prompt: TypeAlias = Rendered | Infill | Text


class Subgrammar(Struct, frozen=True):
    kind: Literal["json", "gbnf", "regex"]
    text: str
    param: str
    """The request field to blame."""
    strict: bool
    """If false, whatever cannot be enforced is left out."""


class Grammar(Struct):
    lark: str
    """In llguidance's dialect. `@g0` is the first of the parts."""
    parts: tuple[Subgrammar, ...]
    opening: str = ""
    """What the prompt already holds of the text that the grammar describes."""


class ReasoningRules(Struct, kw_only=True):
    open: str
    close: str
    opened: bool
    """Whether the prompt ends inside the reasoning."""
    budget: int | None
    closing_words: str


class Marker(Struct, frozen=True, array_like=True):
    """A token that has a meaning in a prompt."""

    token: int
    control: bool
    """False for one that a vocabulary also offers as text, as Qwen's does `<think>`."""


# Front to worker


class Load(Struct, tag=True):
    """Which model to serve. A size that is None is chosen by the worker."""

    path: str
    ctx_size: int | None = None
    kv_size: int | None = None
    parallel: int | None = None
    n_threads: int | None = None
    pooling_type: Pooling | None = None
    chat_template: str | None = None
    turns_folder: str | None = None
    """Where the workers of one server keep the locks by which they share the CPU."""


class Job(Struct, tag=True, kw_only=True):
    id: int = 0
    """Set when the job is submitted."""


class Generate(Job):
    """Continue each prompt `n` times. Choice `p * n + k` is the k-th for prompt p."""

    prompts: list[Prompt]
    sampling: Sampling
    n: int = 1
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None
    """How many alternatives to report beside each token's log probability."""
    echo: bool = False
    grammar: Grammar | None = None
    reasoning: ReasoningRules | None = None
    tagged: frozenset[int] = frozenset()
    """The marker tokens to tag in the text (`corral.markers.TAG`)."""
    cache_scope: str = ""
    """Only jobs of the same scope reuse each other's work."""


class Embed(Job):
    inputs: list[Text]
    dimensions: int | None = None
    normalize: int = 2
    truncate: bool = False
    """Cut an input that is too long, instead of refusing it."""


class Rerank(Job):
    query: str
    documents: list[str]
    max_document_tokens: int | None = None
    truncate: bool = True
    """Cut a pair that is too long, instead of refusing it."""


class Tokenize(Job):
    text: Rendered | str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class Detokenize(Job):
    tokens: list[int]


class ListDevices(Job):
    pass


class ReportStatus(Job):
    pass


class Cancel(Struct, tag=True):
    job: int


AnyJob: TypeAlias = Generate | Embed | Rerank | Tokenize | Detokenize | ListDevices | ReportStatus
Command: TypeAlias = Load | Cancel | AnyJob


# Worker to front


class Facts(Struct, kw_only=True):
    """What a loaded model is and can do."""

    abilities: list[Ability]
    architecture: str
    weight_type: str
    parameters: int
    size: int
    devices: list[str]
    trained_ctx_size: int
    ctx_size: int
    kv_size: int
    parallel: int
    dimensions: int
    chat_template: str | None
    bos_token: str
    eos_token: str
    markers: dict[str, Marker]
    sampling: Sampling


class Ready(Struct, tag=True):
    facts: Facts


class LoadFailed(Struct, tag=True):
    message: str


class Event(Struct, tag=True):
    job: int


class Accepted(Event):
    prompt_tokens: int


class Candidate(Struct, array_like=True):
    token: int
    piece: bytes
    logprob: float


class ScoredToken(Struct, array_like=True):
    token: int
    piece: bytes
    offset: int
    """Where the token starts in its choice's text, in characters."""
    logprob: float | None
    """None for the first token of a prompt, which nothing predicts."""
    alternatives: list[Candidate]


class Ending(Struct, kw_only=True):
    """Why a choice ended, and what it cost."""

    reason: Literal["eos", "word", "limit", "context"]
    word: str | None
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    queued_ms: float
    prompt_ms: float
    generation_ms: float


class Delta(Event, omit_defaults=True):
    choice: int
    text: str
    tokens: list[int] = []
    scored: list[ScoredToken] = []
    ending: Ending | None = None


class Vectors(Event):
    rows: list[bytes]
    """Little-endian float32."""


class Scores(Event):
    logits: list[float]


class Tokenized(Event):
    tokens: list[int]
    pieces: list[bytes]


class Detokenized(Event):
    text: str


class Device(Struct):
    name: str
    description: str
    backend: str
    kind: Literal["cpu", "gpu", "igpu", "accel"]
    total_memory: int
    free_memory: int


class Devices(Event):
    devices: list[Device]


class Activity(Struct, kw_only=True):
    """One choice, or one embedding or rerank job, in progress."""

    job: int
    kind: Literal["completion", "embedding", "rerank"]
    state: Literal["queued", "processing_prompt", "generating"]
    prompt_tokens: int
    completion_tokens: int = 0
    prompt_ms: float = 0.0
    generation_ms: float = 0.0


class Status(Event):
    activities: list[Activity]
    live_cells: int = 0
    cached_cells: int = 0
    preemptions: int = 0


class Failed(Event):
    message: str
    clients_fault: bool
    param: str | None = None
    code: str | None = None

    @classmethod
    def of(cls, job: int, error: CorralError) -> "Failed":
        return cls(job, error.message, isinstance(error, InvalidRequest), error.param, error.code)

    def error(self) -> CorralError:
        kind = InvalidRequest if self.clients_fault else CorralError
        return kind(self.message, param=self.param, code=self.code)


AnyEvent: TypeAlias = (
    Accepted | Delta | Vectors | Scores | Tokenized | Detokenized | Devices | Status | Failed
)
Report: TypeAlias = Ready | LoadFailed | AnyEvent


# Framing: a four-byte length, then a MessagePack list of messages

HEADER_SIZE = 4

M = TypeVar("M")


def frame(messages: Sequence[Command | Report]) -> bytes:
    body = msgspec.msgpack.encode(messages)
    return len(body).to_bytes(HEADER_SIZE) + body


class Unframer(Generic[M]):
    """Turns the bytes of a stream, however they are cut, back into messages."""

    def __init__(self, decoder: msgspec.msgpack.Decoder[list[M]]) -> None:
        self._decoder = decoder
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[M]:
        buffer = self._buffer
        buffer += data
        messages: list[M] = []
        while len(buffer) >= (end := HEADER_SIZE + int.from_bytes(buffer[:HEADER_SIZE])):
            messages += self._decoder.decode(buffer[HEADER_SIZE:end])
            del buffer[:end]
        return messages
