"""The messages from the front to a worker."""

from typing import ClassVar, Literal, TypeAlias

from msgspec import Struct

from corral.protocol.values import (
    Adapters,
    AudioFormat,
    CacheType,
    FlashAttention,
    Grammar,
    JobKind,
    Pooling,
    Prompt,
    ReasoningRules,
    Rendered,
    Sampling,
    Sliding,
    Text,
)

MetadataValue: TypeAlias = bool | int | float | str
RopeScaling: TypeAlias = Literal["none", "linear", "yarn"]
SplitMode: TypeAlias = Literal["none", "layer", "row", "tensor"]


class AwaitedModel(Struct, frozen=True):
    """A model that loads at the start, and has not yet."""

    memory: int
    """The bytes that it needs with a useful context."""
    devices: list[str]
    generates: bool


class Neighbours(Struct, frozen=True):
    """What a server's other models need, beyond what the devices' free memory shows."""

    promised: int = 0
    """The bytes of the host's memory that look free, but that loaded models map or will fill."""
    on_igpu: int = 0
    """The bytes that loaded models have on an integrated GPU."""
    awaited: tuple[AwaitedModel, ...] = ()


class Load(Struct, tag=True):
    """Which model to serve, with its settings (`config.model`). None lets the worker choose."""

    path: str
    projector: str | None = None
    adapters: list[str] = []
    draft_path: str | None = None
    draft_is_optional: bool = False
    """Whether to leave the draft model out, rather than cut the context or the GPU's layers."""
    speculative: bool | None = None
    ctx_size: int | None = None
    kv_size: int | None = None
    parallel: int | None = None
    pooling_type: Pooling | None = None
    chat_template: str | None = None
    image_min_tokens: int | None = None
    image_max_tokens: int | None = None
    devices: list[str] = []
    n_gpu_layers: int | None = None
    n_cpu_moe: int | None = None
    split_mode: SplitMode = "layer"
    tensor_split: list[float] = []
    main_gpu: int | None = None
    override_tensor: dict[str, str] = {}
    """The buffer type for the tensors whose names match each pattern."""
    override_kv: dict[str, MetadataValue] = {}
    rpc: list[str] = []
    lib_variant: str | None = None
    n_threads: int | None = None
    cpu_mask: list[int] = []
    cpu_strict: bool = False
    cache_type_k: CacheType = "f16"
    cache_type_v: CacheType = "f16"
    flash_attn_type: FlashAttention = "auto"
    swa_full: bool | None = None
    n_batch: int | None = None
    n_ubatch: int | None = None
    use_mmap: bool | None = None
    use_mlock: bool = False
    no_extra_bufts: bool = False
    cpu_kernels: bool | str = True
    batch_weights: bool | None = None
    rope_freq_base: float | None = None
    rope_freq_scale: float | None = None
    rope_scaling: RopeScaling | None = None
    yarn_orig_ctx: int | None = None
    yarn_ext_factor: float | None = None
    yarn_attn_factor: float | None = None
    yarn_beta_fast: float | None = None
    yarn_beta_slow: float | None = None
    cache_ram: int | None = None
    cache_disk: int = 0
    neighbours: Neighbours = Neighbours()
    state_folder: str = ""
    kernel_folder: str = ""
    """The folder that keeps the kernels' machine code. Without one, every load compiles it."""
    name: str = "The model"
    """What the worker's log calls it."""
    lock_folder: str | None = None
    """The folder of the locks by which the workers of one server take turns at the CPU."""


class Job(Struct, tag=True, kw_only=True):
    id: int = 0
    """The front sets it when it submits the job."""
    caller: str = ""
    """Who sent the request, by API key. A worker shares threads, time and caches by caller."""


class EngineJob(Job):
    """A job that must be admitted, and that the engine computes in steps."""

    kind: ClassVar[JobKind]
    """What status reports call such a job."""


class GenerateOptions(EngineJob, kw_only=True):
    """The fields of `Generate` that a request gives as they are, whatever its model."""

    n: int = 1
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None
    """How many alternatives to report beside each token's log probability."""
    echo: bool = False
    labels: list[int] = []
    """With `max_tokens` 0, the tokens whose logits to report at the end of each prompt."""
    prediction: str = ""
    """What the client expects the reply to be."""
    cache_scope: str | None = ""
    """Only jobs of the same scope reuse each other's work. None is a scope of its own."""
    slot_label: int = 0
    """The label under which `ManageState` finds the finished sequence."""


class Generate(GenerateOptions):
    """Continue each prompt `n` times. Choice `p * n + k` is the k-th for prompt p."""

    kind = "completion"
    prompts: list[Prompt]
    sampling: Sampling
    grammar: Grammar | None = None
    reasoning: ReasoningRules | None = None
    tagged: frozenset[int] = frozenset()
    """The marker tokens to tag in the text (`corral.text.markers.TAG`)."""
    adapters: Adapters = ()
    sliding: Sliding | None = None
    owner: str = ""
    """The owner of that label (`ManageState.owner`)."""
    reads_ahead: bool = False
    """Whether it only caches the start of the next turn for that label. No client waits for it."""


class Embed(EngineJob):
    kind = "embedding"
    inputs: list[Text]
    dimensions: int | None = None
    normalize: int = 2
    truncate: bool = False
    """Whether to cut an input that is too long, instead of refusing it."""
    prompt_name: str | None = None
    """Which of the model's own prompts goes before each text. None is the model's default."""


class Rerank(EngineJob):
    kind = "rerank"
    query: str
    documents: list[str]
    max_document_tokens: int | None = None
    truncate: bool = True
    """Whether to cut a pair that is too long, instead of refusing it."""


class Speak(EngineJob):
    kind = "speech"
    text: str
    voice: str
    speed: float
    format: AudioFormat
    sampling: Sampling


class Transcribe(EngineJob, kw_only=True):
    """One window of a file. The times in its `Transcript` count from the window's start."""

    kind = "transcription"
    samples: bytes
    is_first: bool = True
    """Whether it opens its file. A client has nothing to show until such a window is done."""
    languages: list[str] = []
    """The languages that it may be in. With none, it may be in any."""
    translate: bool = False
    prompt: str = ""
    temperature: float = 0.0
    """From 0, it is raised for as long as the text is unlikely or repeats itself."""
    with_words: bool = False


class Tokenize(Job):
    text: Rendered | str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class Detokenize(Job):
    tokens: list[int]


class ManageState(Job):
    action: Literal["save", "restore", "erase"]
    slot_label: int
    name: str
    """The name of the state's file. Erasing without a name forgets the labelled sequence."""
    owner: str = ""
    """Each owner has labels and file names of its own."""


class ListDevices(Job):
    pass


class ReportStatus(Job):
    pass


class Cancel(Struct, tag=True):
    job: int


class Ping(Struct, tag=True):
    """A worker answers with `Pong` once this has passed its command thread and its engine's."""
