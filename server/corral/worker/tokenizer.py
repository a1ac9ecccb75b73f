"""From a request's text to tokens."""

import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, cached_property, partial
from itertools import accumulate, groupby, pairwise

import tokenizers

from corral.errors import InvalidRequest
from corral.llama.model import Model
from corral.markers import ESCAPE, Markers, unescape
from corral.protocol import Marker
from corral.text_limit import check_text
from corral.worker.intake import stop_if_cancelled

MOST_PIECES = 2**18
_SHORT_TEXT = 2**14
_ADDED_AT_ONCE = 1024
_LONG_TEXT = 2**18


class _Original:
    """A Hugging Face tokenizer that several threads can use."""

    def __init__(self, definition: str) -> None:
        self._definition = definition
        self._usual = self._load(parse_special=True)
        added = self._usual.get_added_tokens_decoder()
        self._special = {token for token, each in added.items() if each.special}

    def encode(self, text: str, parse_special: bool) -> list[int]:
        tokens = _ids(self._usual, text)
        if parse_special or self._special.isdisjoint(tokens):
            return tokens
        return _ids(self._literal, text)

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        """A second one, as the switch cannot be set for one call. Few texts need it."""
        return self._load(parse_special=False)

    def _load(self, *, parse_special: bool) -> tokenizers.Tokenizer:
        tokenizer: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(self._definition)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = not parse_special
        return tokenizer


def _ids(tokenizer: tokenizers.Tokenizer, text: str) -> list[int]:
    # Unlike `encode`, the batch call lets the engine's thread run meanwhile.
    ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
    return ids


class Tokenizer:
    """Uses the model's original tokenizer where the file carries it, as corral's imports do.

    llama.cpp's own are close copies: its WordPiece, for one, differs on Korean and Hindi.
    """

    def __init__(self, model: Model, chat_template: str | None = None) -> None:
        self.vocab = vocab = model.vocab
        definition = model.metadata("tokenizer.huggingface.json")
        self._original = _Original(definition) if definition else None
        self._long_text = threading.Lock()
        self._added = cache(self._find_added)

        around = vocab.tokenize("", add_special=True, parse_special=False)
        self.opening = around[:1] if vocab.adds_bos or vocab.word_pieces else []
        self.closing = around[len(self.opening) :]

        # Some added tokens are only text (`<table>`, runs of spaces). The template tells which not.
        templated = {
            token
            for token in vocab.user_defined
            if (text := self.text_of(token).strip()) and text in (chat_template or "")
        }
        self.marker_tokens = vocab.control | templated
        self.markers = {
            text: Marker(token, control=token not in templated)
            for token in self.marker_tokens | vocab.unknown
            if len(text := self.text_of(token)) > 1
        }
        self._markers = Markers(self.markers)

    def text_of(self, token: int | None) -> str:
        return "" if token is None else self.vocab.piece(token).decode(errors="replace")

    def encode(self, text: str, *, parse_special: bool) -> list[int]:
        check_text(text)
        # One at a time, since tokenizing takes a few hundred times the text's own memory.
        with self._long_text if len(text) > _LONG_TEXT else nullcontext():
            stop_if_cancelled()
            if self._original:
                return self.checked(self._original.encode(text, parse_special), None)
            return self._tokenize(text, parse_special)

    def _tokenize(self, text: str, parse_special: bool = False) -> list[int]:
        """llama.cpp's time grows with the square of the added tokens, so it gets few at once."""
        encode = partial(self.vocab.tokenize, add_special=False, parse_special=parse_special)
        if len(text) < _SHORT_TEXT:
            return encode(text)
        parts, tokens = self._added(parse_special).split(text), []
        cuts = [0, *range(2 * _ADDED_AT_ONCE + 1, len(parts), 2 * _ADDED_AT_ONCE), len(parts)]
        for start, end in pairwise(cuts):
            stop_if_cancelled()
            tokens += encode("".join(parts[start:end]))
        return tokens

    def _find_added(self, parse_special: bool) -> Markers:
        """The tokens at which llama.cpp cuts a text before it tokenizes the rest."""
        vocab = self.vocab
        added = vocab.user_defined | (vocab.control | vocab.unknown if parse_special else set())
        return Markers(filter(None, map(self.text_of, added)))

    def pieces(self, tokens: list[int]) -> list[bytes]:
        if len(tokens) > MOST_PIECES:
            message = f"with_pieces is for up to {MOST_PIECES:,} tokens, not {len(tokens):,}."
            raise InvalidRequest(message, param="with_pieces")
        return list(map(self.vocab.piece, tokens))

    def escape(self, text: str) -> str:
        return self._markers.escape(text)

    def encode_rendered(self, text: str) -> list[int]:
        """Tokenize a rendered conversation, in which only the template's markers count."""
        if ESCAPE not in text:
            return self.encode(text, parse_special=True)
        check_text(text)
        tokens: list[int] = []
        for escaped, parts in groupby(self._markers.split(text), key=lambda part: ESCAPE in part):
            run = "".join(parts)
            if escaped:
                tokens += self._plain(unescape(run), partial(self.encode, parse_special=False))
            else:
                tokens += self.encode(run, parse_special=True)
        return tokens

    def encode_exactly(self, text: bytes) -> list[int]:
        """Tokens for plain text in the midst of a reply: they spell it, and nothing more."""
        check_text(text)
        # Grammars call this from the engine's threads, and only llama.cpp's tokenizer allows that.
        # After a line break, SentencePiece adds no space of its own.
        for lead in ("", "\n"):
            tokens = self._plain(lead + text.decode(errors="replace"), self._tokenize)
            pieces = list(map(self.vocab.piece, tokens))
            starts = list(accumulate(map(len, pieces), initial=0))
            if b"".join(pieces).endswith(text) and starts[-1] - len(text) in starts:
                return tokens[starts.index(starts[-1] - len(text)) :]
        return self.vocab.spell(text)

    def encode_reply(self, text: str) -> list[int]:
        """As `encode_exactly`, with markers as their own tokens."""
        tokens: list[int] = []
        for at, part in enumerate(self._markers.split(text)):
            tokens += [self.markers[part].token] if at % 2 else self.encode_exactly(part.encode())
        return tokens

    def open(self, tokens: list[int]) -> list[int]:
        """Begin with the start token, if the model wants one and it is not there yet."""
        return tokens if tokens[:1] == self.opening else self.opening + tokens

    def frame(self, tokens: list[int]) -> list[int]:
        """Add whichever of the model's start and end tokens are not there yet."""
        return self.open(tokens if tokens[-1:] == self.closing else tokens + self.closing)

    def checked(self, tokens: list[int], param: str | None) -> list[int]:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocab.size:
                raise InvalidRequest(
                    f"Token id {token} is not in this model's vocabulary, which runs from 0 to "
                    f"{self.vocab.size - 1}. /tokenize gives this model's ids. LangChain sends "
                    "OpenAI's unless it has check_embedding_ctx_length=False.",
                    param=param,
                )
        return tokens

    def _plain(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """Tokenizers match some markers even when told not to. Those are spelt out instead."""
        tokens: list[int] = []
        added = b""
        for token in encode(text):
            is_marker = token in self.marker_tokens
            if is_marker or added:
                tokens += self.vocab.spell(self.vocab.piece(token).removeprefix(added))
            else:
                tokens.append(token)
            added = b" " if is_marker and self._adds_space_after(token, encode) else b""
        return tokens

    def _adds_space_after(self, marker: int, encode: Callable[[str], list[int]]) -> bool:
        """SentencePiece starts the text after a marker with a space that nobody wrote."""
        tokens = encode(self.text_of(marker) + "a")
        return b"".join(map(self.vocab.piece, tokens)).endswith(b" a")
