"""The tokenizer in llama.cpp's own terms, for programs that do not read tokenizer.json."""

import base64
import json
import re

from gguf import GGUFWriter, Keys, TokenType

from corral.errors import ModelError
from corral.store.importer.checkpoint import Json, Unsupported
from corral.store.importer.tokenizer import SPACE, steps

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD = r"[^\r\n\p{L}\p{N}]?\p{L}+"
_PUNCTUATION = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"

# llama.cpp has each way of splitting text built in, under a name.
_PRE_TOKENIZERS: dict[tuple[str, ...], str] = {
    (_GPT2,): "gpt-2",
    ("Digits", _GPT2): "smollm",
    (rf"{_CONTRACTIONS}|{_WORD}|\p{{N}}{{1,3}}|{_PUNCTUATION}[\r\n]*|{_SPACES}",): "llama-bpe",
    (rf"{_CONTRACTIONS}|{_WORD}|\p{{N}}|{_PUNCTUATION}[\r\n]*|{_SPACES}",): "qwen2",
    (rf"{_CASED_WORD}|\p{{N}}|{_PUNCTUATION}[\r\n/]*|{_SPACES}",): "tekken",
}

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_NEVER_MERGED = -1e9

# The gguf package does not know these keys yet.
_NFC = "tokenizer.ggml.normalizer.nfc"
_LOWERCASE = "tokenizer.ggml.normalizer.lowercase"
_STRIP_ACCENTS = "tokenizer.ggml.normalizer.strip_accents"


def write_vocabulary(writer: GGUFWriter, spec: Json, size: int) -> None:
    """Adds a serialised tokenizer, with its tokens padded to the embedding table's size."""
    tokens, types = _list_tokens(spec, size)
    match spec["model"]:
        case {"type": "BPE"} if any(s["type"] == "ByteLevel" for s in steps(spec["pre_tokenizer"])):
            _describe_byte_level(writer, spec)
        case {"type": "BPE", "byte_fallback": True}:
            _describe_sentencepiece(writer, spec, tokens)
        case {"type": "Unigram"}:
            _describe_unigram(writer, spec, size)
        case {"type": "WordPiece", "continuing_subword_prefix": "##"}:
            _describe_wordpiece(writer, spec)
            tokens = list(map(_mark_word_start, tokens, types))
        case model:
            raise Unsupported(f"a model whose tokenizer is an unfamiliar kind of {model['type']}")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_string(Keys.Tokenizer.HF_JSON, json.dumps(spec, ensure_ascii=False))


def _list_tokens(spec: Json, size: int) -> tuple[list[str], list[TokenType]]:
    model = spec["model"]
    vocab = model["vocab"]
    if model["type"] == "Unigram":
        entries = [(token, token_id) for token_id, (token, _) in enumerate(vocab)]
    else:
        entries = list(vocab.items())
    if any(token_id >= size for _, token_id in entries):
        raise ModelError(f"tokenizer.json has more tokens than config.json's vocab_size, {size}.")

    tokens = [f"[PAD{token_id}]" for token_id in range(size)]
    types = [TokenType.UNUSED] * size
    for token, token_id in entries:
        is_byte = model.get("byte_fallback") and _BYTE_TOKEN.fullmatch(token)
        tokens[token_id], types[token_id] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in spec["added_tokens"]:
        tokens[added["id"]] = added["content"]
        types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    return tokens, types


def _describe_byte_level(writer: GGUFWriter, spec: Json) -> None:
    splits = tuple(filter(None, map(_split_rule, steps(spec["pre_tokenizer"]))))
    if splits not in _PRE_TOKENIZERS:
        raise Unsupported(f"a model with the pre-tokenizer {' then '.join(splits) or 'none'}")
    normalizers = _only(spec, "normalizer", "NFC")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_PRE_TOKENIZERS[splits])
    writer.add_token_merges([" ".join(pair) for pair in spec["model"]["merges"]])
    writer.add_bool(_NFC, "NFC" in normalizers)


def _split_rule(step: Json) -> str:
    match step:
        case {"type": "Digits", "individual_digits": True}:
            return "Digits"
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return _GPT2 if step["use_regex"] else ""
        case {"type": "Split", "pattern": {"Regex": regex}}:
            if step.get("behavior", "Isolated") == "Isolated" and not step.get("invert"):
                return str(regex)
    return json.dumps(step)


def _describe_sentencepiece(writer: GGUFWriter, spec: Json, tokens: list[str]) -> None:
    normalizers = _only(spec, "normalizer", "Prepend", "Replace")
    _only(spec, "pre_tokenizer", "Metaspace")
    # llama.cpp joins the pair whose result scores highest, so a score is a merge's rank, negated.
    scores: dict[str, float] = {}
    for rank, pair in enumerate(spec["model"]["merges"]):
        scores.setdefault("".join(pair), -float(rank))
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([scores.get(token, _NEVER_MERGED) for token in tokens])
    writer.add_add_space_prefix("Prepend" in normalizers or _prepends_space(spec))


def _describe_unigram(writer: GGUFWriter, spec: Json, size: int) -> None:
    normalizers = _only(spec, "normalizer", "Precompiled", "Replace", "Strip", "Lowercase")
    joins_spaces = "WhitespaceSplit" in _only(spec, "pre_tokenizer", "WhitespaceSplit", "Metaspace")
    scores = [float(score) for _, score in spec["model"]["vocab"]]
    writer.add_tokenizer_model("t5")
    writer.add_token_scores(scores + [0.0] * (size - len(scores)))
    writer.add_add_space_prefix(_prepends_space(spec))
    writer.add_remove_extra_whitespaces(joins_spaces or "Replace" in normalizers)
    if precompiled := normalizers.get("Precompiled"):
        writer.add_precompiled_charsmap(base64.b64decode(precompiled["precompiled_charsmap"]))


def _describe_wordpiece(writer: GGUFWriter, spec: Json) -> None:
    normalizers = _only(spec, "normalizer", "BertNormalizer", "Lowercase")
    _only(spec, "pre_tokenizer", "BertPreTokenizer")
    bert = normalizers.get("BertNormalizer", {"lowercase": False, "strip_accents": False})
    strip_accents = bert["lowercase"] if bert["strip_accents"] is None else bert["strip_accents"]
    writer.add_tokenizer_model("bert")
    writer.add_bool(_LOWERCASE, bert["lowercase"] or "Lowercase" in normalizers)
    writer.add_bool(_STRIP_ACCENTS, strip_accents)


def _mark_word_start(token: str, kind: TokenType) -> str:
    """WordPiece marks the pieces that continue a word; llama.cpp marks those that start one."""
    if kind != TokenType.NORMAL:
        return token
    return token[2:] if token.startswith("##") and len(token) > 2 else SPACE + token


def _prepends_space(spec: Json) -> bool:
    metaspaces = (step for step in steps(spec["pre_tokenizer"]) if step["type"] == "Metaspace")
    return any(metaspace["prepend_scheme"] != "never" for metaspace in metaspaces)


def _only(spec: Json, component: str, *known: str) -> dict[str, Json]:
    """A component's steps by type, all of which must be known."""
    found = {step["type"]: step for step in steps(spec[component])}
    if unknown := [kind for kind in found if kind not in known]:
        raise Unsupported(f"a model with the {component.replace('_', '-')} {unknown[0]}")
    return found
