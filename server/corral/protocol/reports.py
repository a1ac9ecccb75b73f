"""The messages from a worker to the front."""

from typing import Literal

from msgspec import Struct, field

from corral.errors import CorralError, InvalidRequest
from corral.protocol.embedding_prompts import EmbeddingPrompts
from corral.protocol.values import Ability, JobKind, Marker, Sampling


class Summary(Struct, kw_only=True):
    """What a model is and can do, as its files tell. Only GGUF files give the defaulted fields."""

    abilities: list[Ability]
    architecture: str
    weight_type: str
    size: int
    """The bytes of the weights."""
    least_memory: int
    """The bytes that the model needs with the smallest sizes that its settings allow."""
    useful_memory: int = 0
    """The bytes that it needs with a useful context, if its settings leave that open."""
    parameters: int = 0
    trained_ctx_size: int = 0
    dimensions: int = 0
    chat_template: str | None = None
    prompts: EmbeddingPrompts | None = None

    @property
    def parameter_size(self) -> str:
        millions = self.parameters / 1e6
        return f"{millions:.2f}M" if millions < 1000 else f"{millions / 1000:.1f}B"


class Deciding(Struct, kw_only=True):
    """What the front must know of a model to ask it typed questions."""

    labels: dict[str, int] = {}
    """Each answer that is a single token, such as `A`, with that token, in order."""
    kind: str | None = None
    """The file's `decision.type`. It is None for a model that was not trained to decide."""
    template: str = ""
    temperatures: dict[str, float] = {}


class Kernels(Struct):
    """Which of corral's own CPU kernels run a model."""

    instruction_set: str
    names: list[str]
    """The weight types that they multiply, and `attention` if they compute that."""


class Memory(Struct, frozen=True):
    """The bytes that a worker takes once it has grown to its full size."""

    host: int = 0
    """This leaves out weights that are meant to be paged."""
    igpu: int = 0
    """The part of the host's that an integrated GPU holds."""
    gpus: int = 0
    state_store: int = 0
    """The most that `cache_ram` adds to the host's."""


class Facts(Summary, kw_only=True):
    """A model's summary, with what only loading it can tell."""

    devices: list[str]
    parallel: int
    gpu_layers: int = 0
    kernels: Kernels | None = None
    host_experts: int = 0
    """How many layers keep their experts on the host, beside a GPU."""
    memory: Memory = Memory()
    batch_invariant: bool = False
    """Whether a sequence's logits are the same, bit for bit, however its tokens are batched."""
    rewinds: bool = True
    """Whether a sequence can resume at any position. If not, prompts must give their boundaries."""
    ctx_size: int = 0
    kv_size: int = 0
    bos_token: str = ""
    eos_token: str = ""
    markers: dict[str, Marker] = {}
    sampling: Sampling = field(default_factory=Sampling)
    deciding: Deciding = field(default_factory=Deciding)
    voices: list[str] = []
    languages: list[str] = []
    """The codes of the languages that a Whisper model knows."""


class Loading(Struct, tag=True):
    progress: float
    """The share of the weights that has been read, from 0 to 1."""


class Pong(Struct, tag=True):
    pass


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
    """It is None for the first token of a prompt, which nothing predicts."""
    alternatives: list[Candidate]


class Finish(Struct, kw_only=True):
    """Why a choice ended, and what it cost."""

    reason: Literal["eos", "word", "limit", "context"]
    word: str | None
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    dropped_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    queued_ms: float
    prompt_ms: float
    generation_ms: float


class Delta(Event, omit_defaults=True):
    choice: int
    text: str
    tokens: list[int] = []
    scored: list[ScoredToken] = []
    logits: list[float] = []
    finish: Finish | None = None


class Vectors(Event):
    rows: list[bytes]
    """Each input's vector, in little-endian float32."""
    truncated: list[int] = []
    """The inputs that were cut."""


class Scores(Event):
    logits: list[float]
    truncated: list[int] = []
    """The documents that were cut, or whose query was."""


class Audio(Event):
    data: bytes
    last: bool


class Word(Struct):
    word: str
    start: float
    end: float


class Segment(Struct, kw_only=True):
    """A stretch of speech. The fields are OpenAI's, and times are in seconds."""

    start: float
    end: float
    text: str
    tokens: list[Candidate]
    words: list[Word] = []
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    seek: int = 0
    """Where its window starts in the file, in hundredths of a second."""


class Transcript(Event):
    language: str
    segments: list[Segment]


class Tokenized(Event):
    tokens: list[int]
    pieces: list[bytes]


class Detokenized(Event):
    text: str


class StateManaged(Event):
    tokens: int
    size: int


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
    """One choice, or one job of another kind, in progress."""

    job: int
    kind: JobKind
    state: Literal["queued", "processing_prompt", "generating"]
    prompt_tokens: int
    completion_tokens: int = 0
    prompt_ms: float = 0.0
    generation_ms: float = 0.0


class Totals(Struct):
    """What a generator has done since it was loaded."""

    generated_tokens: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    """The prompt tokens that were found in the cache."""
    first_tokens: int = 0
    first_token_seconds: float = 0.0
    """The front counts the first tokens, since their time runs from each request's arrival."""


class Status(Event):
    activities: list[Activity]
    live_cells: int = 0
    cached_cells: int = 0
    preemptions: int = 0
    shared_cells: int = 0
    """The live cells that several running sequences hold."""
    totals: Totals = field(default_factory=Totals)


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
