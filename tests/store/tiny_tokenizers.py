"""The tokenizer files of the tiny checkpoints: small vocabularies in each family's real format."""

import string

_WORDS = [" the", " The", " other", " rain", " and", " is", " in", "ing", "ello", "123", "    "]
_LETTERS = string.ascii_letters + string.digits
_CHARACTERS = _LETTERS + string.punctuation
_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BYTE_LEVEL = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": False,
    "use_regex": False,
}


def _pieces(space):
    """Every longer prefix of the words, shortest first."""
    words = [word.replace(" ", space) for word in _WORDS]
    prefixes = {word[:end] for word in words for end in range(2, len(word) + 1)}
    return sorted(prefixes, key=lambda piece: (len(piece), piece))


def _bpe(alphabet, space, **options):
    tokens = [*alphabet, *_pieces(space)]
    splits = ((piece[:at], piece[at:]) for piece in _pieces(space) for at in range(1, len(piece)))
    merges = [f"{left} {right}" for left, right in splits if left in tokens and right in tokens]
    return {"type": "BPE", "vocab": _numbered(tokens), "merges": merges} | options


def _numbered(tokens):
    return {token: index for index, token in enumerate(tokens)}


def _added(first_id, *tokens, special=True):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [
        {"id": first_id + index, "content": token, "special": special} | flags
        for index, token in enumerate(tokens)
    ]


def _template(single, pair, ids):
    def pieces(text):
        return [
            {"Sequence" if name in "AB" else "SpecialToken": {"id": name, "type_id": 0}}
            for name in text.split()
        ]

    return {
        "type": "TemplateProcessing",
        "single": pieces(single),
        "pair": pieces(pair),
        "special_tokens": {
            name: {"id": name, "ids": [token_id], "tokens": [name]}
            for name, token_id in ids.items()
        },
    }


def _files(settings, **components):
    unset = ("truncation", "padding", "normalizer", "pre_tokenizer", "post_processor", "decoder")
    return {
        "tokenizer.json": {"version": "1.0"} | dict.fromkeys(unset) | components,
        "tokenizer_config.json": settings,
    }


def _byte_level(settings, digits, specials, **components):
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x144)]
    split = {
        "type": "Split",
        "pattern": {"Regex": _SPLIT.replace("DIGITS", digits)},
        "behavior": "Isolated",
        "invert": False,
    }
    return _files(
        settings,
        model=_bpe(map(chr, visible), "Ġ"),
        added_tokens=_added(FIRST_ADDED, *specials),
        pre_tokenizer={"type": "Sequence", "pretokenizers": [split, BYTE_LEVEL]},
        decoder=BYTE_LEVEL,
        **components,
    )


def _qwen(post_processor, *words):
    specials = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
    # As in Qwen2.5, the last of these is not in tokenizer.json.
    added = _added(FIRST_ADDED, *specials) + _added(
        FIRST_ADDED + 3, "<think>", *words, special=False
    )
    settings = {
        "tokenizer_class": "Qwen2Tokenizer",
        "eos_token": "<|im_end|>",
        "added_tokens_decoder": {str(token.pop("id")): token for token in added},
    }
    return _byte_level(
        settings, r"\p{N}", specials, normalizer={"type": "NFC"}, post_processor=post_processor
    )


FIRST_ADDED = 256 + len(_pieces("Ġ"))
"""In the byte-level vocabularies."""

QWEN = _qwen(BYTE_LEVEL)
QWEN_RERANKER = _qwen(BYTE_LEVEL, "no", "yes")
QWEN_EMBEDDING = _qwen(
    _template("A <|endoftext|>", "A B <|endoftext|>", {"<|endoftext|>": FIRST_ADDED})
)

LLAMA3 = _byte_level(
    {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|begin_of_text|>",
        "eos_token": "<|eot_id|>",
    },
    r"\p{N}{1,3}",
    ("<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>", "<|a|>", "<|b|>", "<|c|>"),
    post_processor=_template(
        "<|begin_of_text|> A", "<|begin_of_text|> A B", {"<|begin_of_text|>": FIRST_ADDED}
    ),
)

SENTENCEPIECE = _files(
    {
        "tokenizer_class": "LlamaTokenizer",
        "legacy": False,
        "bos_token": "<s>",
        "eos_token": {"__type": "AddedToken", "content": "</s>", "normalized": False},
        "unk_token": "<unk>",
    },
    model=_bpe(
        ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *_LETTERS],
        "▁",
        unk_token="<unk>",
        fuse_unk=True,
        byte_fallback=True,
    ),
    added_tokens=_added(0, "<unk>", "<s>", "</s>"),
    normalizer={
        "type": "Sequence",
        "normalizers": [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ],
    },
    post_processor=_template("<s> A", "<s> A <s> B", {"<s>": 1}),
)

_BERT_SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
CASED_WORDPIECE = _files(
    # The two files disagree about case, as some models' do. transformers believes this one.
    {"do_lower_case": False},
    model={
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": _numbered(
            [*_BERT_SPECIALS, *_CHARACTERS, *(f"##{c}" for c in _CHARACTERS), "The", "the", "##é"]
        ),
    },
    added_tokens=_added(0, *_BERT_SPECIALS),
    normalizer={
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": True,
        "strip_accents": None,
        "lowercase": True,
    },
    pre_tokenizer={"type": "BertPreTokenizer"},
    post_processor={"type": "BertProcessing", "sep": ["[SEP]", 3], "cls": ["[CLS]", 2]},
)

_XLMR_SPECIALS = ("<s>", "<pad>", "</s>", "<unk>", "<mask>")
UNIGRAM = _files(
    {"tokenizer_class": "XLMRobertaTokenizer"},
    model={
        "type": "Unigram",
        "unk_id": 3,
        "vocab": [[token, 0.0] for token in _XLMR_SPECIALS]
        + [[piece, -3 - i / 97] for i, piece in enumerate(["▁", *_CHARACTERS, *_pieces("▁")])],
    },
    added_tokens=_added(0, *_XLMR_SPECIALS),
    pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"},
    post_processor=_template("<s> A </s>", "<s> A </s> </s> B </s>", {"<s>": 0, "</s>": 2}),
)
