"""The tokens that open, separate and end text."""

from itertools import groupby
from operator import itemgetter

from gguf import GGUFWriter

from corral.store.importer.checkpoint import Checkpoint, Unsupported
from corral.store.importer.tokenizer import ModelTokenizer

# llama.cpp stops at these by their text, whatever the file says.
_ALWAYS_STOP = {
    *("</s>", "<|endoftext|>", "<|end_of_text|>"),
    *("<|end|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
}


def write_special_tokens(
    writer: GGUFWriter, tokenizer: ModelTokenizer, checkpoint: Checkpoint
) -> None:
    before, after = _added_around(tokenizer, "a")
    if len(before) > 1 or len(after) > 1:
        raise Unsupported("a model whose tokenizer adds several tokens before or after its input")
    writer.add_add_bos_token(bool(before))
    writer.add_add_eos_token(bool(after))

    ends = after + _named(tokenizer, checkpoint, "eos")
    # Left unset, an id takes llama.cpp's default, which is some ordinary token.
    if starts := before + _named(tokenizer, checkpoint, "bos") + ends:
        writer.add_bos_token_id(starts[0])
    if ends:
        writer.add_eos_token_id(ends[0])
    if before and after:
        writer.add_sep_token_id(after[0])
    # llama.cpp joins a pair with EOS, and then SEP if told to: RoBERTa has both, BERT one.
    between = _added_around(tokenizer, "a", "a")[1]
    writer.add_add_sep_token(bool(after) and between == after * 2)
    if not after:
        _write_other_ends(writer, tokenizer, ends)

    for token_id, write in (
        (_unknown_id(tokenizer), writer.add_unk_token_id),
        (tokenizer.token_id("pad"), writer.add_pad_token_id),
        (tokenizer.token_id("mask"), writer.add_mask_token_id),
    ):
        if token_id is not None:
            write(token_id)


def _added_around(tokenizer: ModelTokenizer, text: str, pair: str | None = None) -> list[list[int]]:
    """The ids that the tokenizer puts before, between and after one text or a pair."""
    encoding = tokenizer.compiled.encode(text, pair)
    runs: list[list[int]] = [[]]
    marked = zip(encoding.special_tokens_mask, encoding.ids, strict=True)
    for added, tokens in groupby(marked, itemgetter(0)):
        if added:
            runs[-1] += [token for _, token in tokens]
        else:
            runs.append([])
    return runs


def _named(tokenizer: ModelTokenizer, checkpoint: Checkpoint, role: str) -> list[int]:
    """The ids that the files name for a role, first the tokenizer's, which templates use."""
    key = f"{role}_token_id"
    named = checkpoint.read_optional("generation_config.json").get(key, checkpoint.config.get(key))
    ids = [tokenizer.token_id(role), *(named if isinstance(named, list) else [named])]
    size = tokenizer.compiled.get_vocab_size()
    return [token_id for token_id in ids if token_id is not None and 0 <= token_id < size]


def _write_other_ends(writer: GGUFWriter, tokenizer: ModelTokenizer, ends: list[int]) -> None:
    others = [
        token_id
        for token_id in list(dict.fromkeys(ends))[1:]
        if tokenizer.compiled.id_to_token(token_id) not in _ALWAYS_STOP
    ]
    writes = (writer.add_eot_token_id, writer.add_eom_token_id)
    if len(others) > len(writes):
        raise Unsupported(f"a model with more values of eos_token_id than a GGUF holds ({ends})")
    for write, token_id in zip(writes, others, strict=False):
        write(token_id)


def _unknown_id(tokenizer: ModelTokenizer) -> int | None:
    model = tokenizer.spec["model"]
    if token := model.get("unk_token"):
        return tokenizer.compiled.token_to_id(token)
    unknown: int | None = model.get("unk_id", tokenizer.token_id("unk"))
    return unknown
