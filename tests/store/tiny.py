"""Tiny checkpoints with seeded random weights, laid out as transformers saves them."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from tests.store import tiny_tokenizers

WIDTH, FEED_FORWARD, LAYERS, HEADS = 64, 96, 2, 4
PICTURE, PATCH = 16, 4


@dataclass(frozen=True)
class Tiny:
    config: dict
    files: dict = field(default_factory=dict)
    """Text, or a value to write as JSON, by file name."""
    prefix: str = ""
    dtype: str = "F32"
    shards: int = 1

    def but(self, files=None, **config):
        return replace(self, config=self.config | config, files=self.files | (files or {}))

    def write(self, folder):
        for name, content in ({"config.json": self.config} | self.files).items():
            if content is not None:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                text = content if isinstance(content, str) else json.dumps(content)
                (folder / name).write_text(text, encoding="utf-8")

        tensors = self._tensors()
        if self.shards == 1:
            _save(folder / "model.safetensors", tensors, self.dtype)
            return folder
        shard_of = {
            name: f"model-{index % self.shards + 1:05}-of-{self.shards:05}.safetensors"
            for index, name in enumerate(tensors)
        }
        for shard in set(shard_of.values()):
            part = {name: tensors[name] for name in tensors if shard_of[name] == shard}
            _save(folder / shard, part, self.dtype)
        index = {"metadata": {}, "weight_map": shard_of}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        return folder

    def _tensors(self):
        body, head = _SHAPES.get(self.config["model_type"], _decoder_shapes)(self.config)
        shapes = {self.prefix + name: shape for name, shape in body.items()} | head
        random = np.random.RandomState(0)  # Unlike Generator's, its stream never changes.
        return {name: _initial(random, name, shape) for name, shape in shapes.items()}


@dataclass(frozen=True)
class TinyAdapter:
    """A LoRA adapter as PEFT saves it."""

    base: Tiny
    config: dict

    def but(self, **config):
        return replace(self, config=self.config | config)

    def write(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "bias": "none"} | self.config
        (folder / "adapter_config.json").write_text(json.dumps(config))
        random, tensors = np.random.RandomState(1), {}
        for name, weight in self.base._tensors().items():
            module, _, parameter = name.rpartition(".")
            kind = module.rpartition(".")[2]
            if parameter != "weight" or kind not in config["target_modules"]:
                continue
            rank, (rows, columns) = (
                config.get("rank_pattern", {}).get(kind, config["r"]),
                weight.shape,
            )
            shapes = {"lora_A.weight": (rank, columns), "lora_B.weight": (rows, rank)}
            if kind == "embed_tokens":
                shapes = {"lora_embedding_A": (rank, rows), "lora_embedding_B": (columns, rank)}
                tensors[f"base_model.model.{module}.base_layer.weight"] = weight
            for factor, shape in shapes.items():
                tensors[f"base_model.model.{module}.{factor}"] = random.normal(0, 0.1, shape)
        _save(folder / "adapter_model.safetensors", tensors, "F32")
        return folder


def _initial(random, name, shape):
    """Large enough that a misplaced tensor or a wrong position shows in the output."""
    if len(shape) == 2:
        return random.normal(0, 1.5 / shape[1] ** 0.5, shape)
    is_gain = re.search(r"(norm\d?|_ln)\.weight$", name.lower())
    return random.normal(1 if is_gain else 0, 0.2, shape)


def _save(path, tensors, dtype):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        stored = values.astype("<f2" if dtype == "F16" else "<f4")
        if dtype == "BF16":
            stored = (stored.view("<u4") >> 16).astype("<u2")
        offsets = [len(data), len(data) + stored.nbytes]
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
        data += stored.tobytes()
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    path.write_bytes(len(encoded).to_bytes(8, "little") + encoded + data)


def _module(name, *shape, bias=True):
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})


def _decoder_shapes(config):
    head_size = config.get("head_dim", WIDTH // HEADS)
    queries, keys = HEADS * head_size, config["num_key_value_heads"] * head_size
    biased = config["model_type"] == "qwen2" or config.get("attention_bias")
    body = {"embed_tokens.weight": (config["vocab_size"], WIDTH), "norm.weight": (WIDTH,)}
    for index in range(config["num_hidden_layers"]):
        attention, mlp = f"layers.{index}.self_attn", f"layers.{index}.mlp"
        body |= _module(f"{attention}.q_proj", queries, WIDTH, bias=biased)
        body |= _module(f"{attention}.k_proj", keys, WIDTH, bias=biased)
        body |= _module(f"{attention}.v_proj", keys, WIDTH, bias=biased)
        body |= _module(f"{attention}.o_proj", WIDTH, queries, bias=config.get("attention_bias"))
        body |= _module(f"{mlp}.gate_proj", FEED_FORWARD, WIDTH, bias=False)
        body |= _module(f"{mlp}.up_proj", FEED_FORWARD, WIDTH, bias=False)
        body |= _module(f"{mlp}.down_proj", WIDTH, FEED_FORWARD, bias=False)
        body[f"layers.{index}.input_layernorm.weight"] = (WIDTH,)
        body[f"layers.{index}.post_attention_layernorm.weight"] = (WIDTH,)
        if config["model_type"] == "qwen3":
            body |= {f"{attention}.{part}_norm.weight": (head_size,) for part in "qk"}
    has_head = config["architectures"][0].endswith("LM") and not config.get("tie_word_embeddings")
    return body, {"lm_head.weight": (config["vocab_size"], WIDTH)} if has_head else {}


def _encoder_shapes(config):
    body = {
        "embeddings.word_embeddings.weight": (config["vocab_size"], WIDTH),
        "embeddings.position_embeddings.weight": (config["max_position_embeddings"], WIDTH),
        "embeddings.token_type_embeddings.weight": (config["type_vocab_size"], WIDTH),
        **_module("embeddings.LayerNorm", WIDTH),
    }
    for index in range(LAYERS):
        layer = f"encoder.layer.{index}"
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            body |= _module(f"{layer}.attention.{name}", WIDTH, WIDTH)
        body |= _module(f"{layer}.attention.output.LayerNorm", WIDTH)
        body |= _module(f"{layer}.intermediate.dense", FEED_FORWARD, WIDTH)
        body |= _module(f"{layer}.output.dense", WIDTH, FEED_FORWARD)
        body |= _module(f"{layer}.output.LayerNorm", WIDTH)
    if config["architectures"] != ["XLMRobertaForSequenceClassification"]:
        return body, {}
    head = _module("classifier.dense", WIDTH, WIDTH) | _module("classifier.out_proj", 1, WIDTH)
    return body, head


def _nomic_shapes(config):
    body = {
        "embeddings.word_embeddings.weight": (config["vocab_size"], WIDTH),
        "embeddings.token_type_embeddings.weight": (2, WIDTH),
        **_module("emb_ln", WIDTH),
    }
    for index in range(LAYERS):
        layer = f"encoder.layers.{index}"
        body |= _module(f"{layer}.norm1", WIDTH) | _module(f"{layer}.norm2", WIDTH)
        body[f"{layer}.attn.Wqkv.weight"] = (3 * WIDTH, WIDTH)
        body[f"{layer}.attn.out_proj.weight"] = (WIDTH, WIDTH)
        body |= {f"{layer}.mlp.{name}.weight": (FEED_FORWARD, WIDTH) for name in ("fc11", "fc12")}
        body[f"{layer}.mlp.fc2.weight"] = (WIDTH, FEED_FORWARD)
    return body, {}


def _idefics3_shapes(config):
    text, head = _decoder_shapes(config["text_config"])
    vision = {
        **_module("embeddings.patch_embedding", WIDTH, 3, PATCH, PATCH),
        "embeddings.position_embedding.weight": ((PICTURE // PATCH) ** 2, WIDTH),
        **_module("post_layernorm", WIDTH),
    }
    for index in range(LAYERS):
        layer = f"encoder.layers.{index}"
        vision |= _module(f"{layer}.layer_norm1", WIDTH) | _module(f"{layer}.layer_norm2", WIDTH)
        for name in ("q", "k", "v", "out"):
            vision |= _module(f"{layer}.self_attn.{name}_proj", WIDTH, WIDTH)
        vision |= _module(f"{layer}.mlp.fc1", FEED_FORWARD, WIDTH)
        vision |= _module(f"{layer}.mlp.fc2", WIDTH, FEED_FORWARD)
    body = {f"text_model.{name}": shape for name, shape in text.items()}
    body |= {f"vision_model.{name}": shape for name, shape in vision.items()}
    return body | {"connector.modality_projection.proj.weight": (WIDTH, 4 * WIDTH)}, head


_SHAPES = {
    "bert": _encoder_shapes,
    "xlm-roberta": _encoder_shapes,
    "nomic_bert": _nomic_shapes,
    "idefics3": _idefics3_shapes,
}


def picture():
    """Seeded noise, of the size that the vision encoder takes."""
    return np.random.RandomState(0).randint(0, 256, (PICTURE, PICTURE, 3)).astype(np.uint8)


def modules(*kinds, **pooling):
    """sentence-transformers' files for a Transformer, a Pooling and any further modules."""
    listed = [
        {
            "idx": index,
            "name": str(index),
            "path": f"{index}_{kind}" if index else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, kind in enumerate(("Transformer", "Pooling", *kinds))
    ]
    config = {"word_embedding_dimension": WIDTH} | pooling
    return {"modules.json": listed, "1_Pooling/config.json": config}


def _config(model_type, model_class, **more):
    return {
        "model_type": model_type,
        "architectures": [model_class],
        "vocab_size": 384,
        "hidden_size": WIDTH,
        "intermediate_size": FEED_FORWARD,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "max_position_embeddings": 256,
    } | more


def _decoder(model_type, files, dtype="F32", shards=1, **more):
    config = _config(model_type, f"{model_type.title()}ForCausalLM", num_key_value_heads=2, **more)
    return Tiny(config, files, "model.", dtype, shards)


QWEN2 = _decoder("qwen2", tiny_tokenizers.QWEN, tie_word_embeddings=True, rope_theta=1e6)
QWEN3 = _decoder(
    "qwen3",
    tiny_tokenizers.QWEN,
    dtype="BF16",
    shards=3,
    head_dim=32,
    rope_parameters={"rope_type": "default", "rope_theta": 500.0},
)
LLAMA3 = _decoder(
    "llama",
    tiny_tokenizers.LLAMA3,
    rope_theta=500.0,
    rope_scaling={
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
)
LLAMA2 = _decoder(
    "llama",
    tiny_tokenizers.SENTENCEPIECE,
    dtype="F16",
    attention_bias=True,
    rope_scaling={"type": "linear", "factor": 2.0},
)
MISTRAL = _decoder("mistral", tiny_tokenizers.SENTENCEPIECE, sliding_window=200)
# It has enough layers for one without positions, and leaves rope_theta to transformers' default.
SMOLLM3 = _decoder(
    "smollm3",
    tiny_tokenizers.LLAMA3,
    architectures=["SmolLM3ForCausalLM"],
    num_hidden_layers=5,
    tie_word_embeddings=True,
    pad_token_id=None,
    bos_token_id=None,
    eos_token_id=None,
)
BERT = Tiny(_config("bert", "BertModel", type_vocab_size=2), tiny_tokenizers.CASED_WORDPIECE)
XLMR = Tiny(
    _config("xlm-roberta", "XLMRobertaModel", type_vocab_size=1, max_position_embeddings=258),
    tiny_tokenizers.UNIGRAM,
)
NOMIC = Tiny(
    _config(
        "nomic_bert",
        "NomicBertModel",
        max_position_embeddings=2048,
        activation_function="swiglu",
        rotary_emb_base=1000,
    ),
    tiny_tokenizers.CASED_WORDPIECE | modules(pooling_mode_mean_tokens=True),
)
IDEFICS3 = Tiny(
    {
        "model_type": "idefics3",
        "architectures": ["Idefics3ForConditionalGeneration"],
        "scale_factor": 2,
        "tie_word_embeddings": False,
        "text_config": LLAMA3.config | {"pad_token_id": 0},
        "vision_config": _config(
            "idefics3_vision", "Idefics3VisionTransformer", image_size=PICTURE, patch_size=PATCH
        ),
    },
    tiny_tokenizers.LLAMA3
    | {
        "preprocessor_config.json": {
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "size": {"longest_edge": PICTURE},
        },
        "chat_template.json": {"chat_template": "{{ messages[0].content }}"},
    },
    "model.",
)
QWEN3_RERANKER = QWEN3.but(
    tiny_tokenizers.QWEN_RERANKER
    | {"README.md": "---\nlicense: mit\n---\n# Qwen3-Reranker-0.6B\n"},
    max_position_embeddings=4096,
)

GENERATORS = {
    "qwen2": QWEN2,
    "qwen2-yarn": QWEN2.but(
        rope_theta=500.0,
        rope_scaling={"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64},
    ),
    "qwen3": QWEN3,
    "llama3": LLAMA3,
    "llama2": LLAMA2,
    "mistral": MISTRAL,
    "smollm3": SMOLLM3,
}
EMBEDDERS = {
    "bert-cased": BERT,
    "xlmr": XLMR.but(modules(pooling_mode_cls_token=True, pooling_mode_mean_tokens=False)),
    "qwen3-embedding": replace(QWEN3, prefix="").but(
        tiny_tokenizers.QWEN_EMBEDDING | modules(pooling_mode="lasttoken"),
        architectures=["Qwen3Model"],
    ),
}
RERANKERS = {
    "xlmr-reranker": replace(XLMR, prefix="roberta.").but(
        architectures=["XLMRobertaForSequenceClassification"], id2label={"0": "LABEL_0"}
    ),
}
LONG_EMBEDDERS = {
    "nomic": NOMIC,
    # As published: a generator's class, a bare model's tensors, and a prompt for queries only.
    "qwen3-embedding-long": EMBEDDERS["qwen3-embedding"].but(
        {
            "config_sentence_transformers.json": {
                "prompts": {"query": "Instruct: Find passages\nQuery:", "document": ""},
                "default_prompt_name": None,
            }
        },
        architectures=["Qwen3ForCausalLM"],
        tie_word_embeddings=True,
        max_position_embeddings=4096,
    ),
}
JUDGES = {"judge": QWEN3_RERANKER, "judge-tied": QWEN3_RERANKER.but(tie_word_embeddings=True)}
"""Rerankers that are generators."""
ALL = GENERATORS | EMBEDDERS | RERANKERS | LONG_EMBEDDERS | JUDGES

_ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
ADAPTERS = {
    "llama-everywhere": TinyAdapter(
        LLAMA3,
        {
            "r": 4,
            "lora_alpha": 8,
            "target_modules": [
                *_ATTENTION,
                "gate_proj",
                "up_proj",
                "down_proj",
                "embed_tokens",
                "lm_head",
            ],
        },
    ),
    "smollm3-attention": TinyAdapter(
        SMOLLM3, {"r": 4, "lora_alpha": 4, "target_modules": _ATTENTION}
    ),
    "qwen3-patterns": TinyAdapter(
        QWEN3,
        {
            "r": 8,
            "lora_alpha": 4,
            "use_rslora": True,
            "target_modules": _ATTENTION,
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {"layers.1.self_attn.o_proj": 12, "k_proj": 1},
        },
    ),
}


def with_real_xlmr_vocabulary():
    path = Path(hf_hub_download("FacebookAI/xlm-roberta-base", "tokenizer.json"))
    return XLMR.but({"tokenizer.json": path.read_text(encoding="utf-8")}, vocab_size=250_002)
