"""The tokenizer as transformers builds it: tokenizer.json, amended by the files beside it."""

import json
from dataclasses import dataclass

from tokenizers import AddedToken, Tokenizer

from corral.errors import ModelError
from corral.store.importer.checkpoint import Checkpoint, Json, Unsupported

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


@dataclass(frozen=True)
class ModelTokenizer:
    spec: Json
    """The contents of tokenizer.json, in the form that the tokenizers library writes today."""
    compiled: Tokenizer
    settings: Json
    """The contents of tokenizer_config.json."""

    def token_id(self, role: str) -> int | None:
        """The id of the token that the settings name for a role such as "eos"."""
        token = self.settings.get(f"{role}_token")
        return self.compiled.token_to_id(_content(token)) if token else None


def read_tokenizer(checkpoint: Checkpoint, default_class: str, vocab_size: int) -> ModelTokenizer:
    if "tokenizer.json" not in checkpoint.files.names:
        raise Unsupported("a model without a tokenizer.json")
    settings = checkpoint.read_optional("tokenizer_config.json")
    if "added_tokens_decoder" not in settings:
        settings |= checkpoint.read_optional("special_tokens_map.json")
    try:
        tokenizer = Tokenizer.from_file(str(checkpoint.path("tokenizer.json")))
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(f"tokenizer.json is not valid: {error}.") from error
    _add_tokens(tokenizer, settings)

    spec = json.loads(tokenizer.to_str()) | {"truncation": None, "padding": None}
    # Fine-tunes often add a padding token that has no embedding. Its text must stay text.
    spec["added_tokens"] = [token for token in spec["added_tokens"] if token["id"] < vocab_size]
    # Where transformers has no tokenizer class for an architecture, it ignores `tokenizer_class`.
    if default_class != "TokenizersBackend":
        named_class = settings.get("tokenizer_class") or default_class
        spec |= _class_overrides(named_class.removesuffix("Fast"), spec["model"], settings)
    if checkpoint.read_optional("sentence_bert_config.json").get("do_lower_case"):
        lowercase_first = [{"type": "Lowercase"}, *steps(spec["normalizer"])]
        spec["normalizer"] = {"type": "Sequence", "normalizers": lowercase_first}
    return ModelTokenizer(spec, Tokenizer.from_str(json.dumps(spec)), settings)


def steps(component: Json | None) -> list[Json]:
    """One component of a spec as a flat list."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    parts = component.get("normalizers") or component.get("pretokenizers") or []
    return [step for part in parts for step in steps(part)]


def _class_overrides(name: str, model: Json, settings: Json) -> Json:
    """These classes take the vocabulary from tokenizer.json but build other parts themselves.

    GPT2Tokenizer is left out on purpose. Since transformers 5 it drops the step that splits
    digits, which SmolLM2 was trained with.
    """
    match name, model:
        case "BertTokenizer", {"type": "WordPiece"}:
            normalizer = {
                "type": "BertNormalizer",
                "clean_text": True,
                "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
                "strip_accents": settings.get("strip_accents"),
                "lowercase": settings.get("do_lower_case", True),
            }
            return {"normalizer": normalizer}
        case "LlamaTokenizer", {"type": "BPE", "byte_fallback": True}:
            prepend = "always" if settings.get("legacy") else "first"
            return {"normalizer": None, "pre_tokenizer": _metaspace(settings, prepend, split=False)}
        case "XLMRobertaTokenizer", {"type": "Unigram"}:
            splits = [{"type": "WhitespaceSplit"}, _metaspace(settings, "always", split=True)]
            return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": splits}}
    return {}


def _metaspace(settings: Json, prepend: str, *, split: bool) -> Json:
    return {
        "type": "Metaspace",
        "replacement": SPACE,
        "prepend_scheme": "never" if settings.get("add_prefix_space") is False else prepend,
        "split": split,
    }


def _add_tokens(tokenizer: Tokenizer, settings: Json) -> None:
    listed = settings.get("added_tokens_decoder") or {}
    tokenizer.add_tokens([_added_token(listed[token_id]) for token_id in sorted(listed, key=int)])

    special = [settings.get(f"{role}_token") for role in _ROLES]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        extra = settings.get(key) or []
        special += extra.values() if isinstance(extra, dict) else extra
    added = {token["content"] for token in json.loads(tokenizer.to_str())["added_tokens"]}
    tokenizer.add_special_tokens(
        [_added_token(token) for token in special if token and _content(token) not in added]
    )


def _added_token(token: str | Json) -> AddedToken:
    if isinstance(token, str):
        return AddedToken(token, special=True)
    flags = {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
    return AddedToken(token["content"], **flags)


def _content(token: str | Json) -> str:
    return token if isinstance(token, str) else token["content"]
