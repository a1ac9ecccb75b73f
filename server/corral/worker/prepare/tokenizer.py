"""From a request's text to tokens."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import groupby

import tokenizers

from corral.backends.llama.model import Model
from corral.errors import InvalidRequest
from corral.protocol import Marker
from corral.text.limits import MOST_CHARACTERS, MOST_PIECES, MOST_TOKENS, check_text
from corral.text.markers import ESCAPE, Markers, unescape
from corral.worker.intake import stop_if_cancelled
from corral.worker.prepare.text_pieces import tokenize_in_pieces

_WRITTEN_BY_CORRAL = "<think></think><tool_call></tool_call><tool_response></tool_response>"
"""These count as markers even in a template that lacks them, since corral writes or reads them."""


def check_token_count(count: int) -> None:
    if count > MOST_TOKENS:
        raise InvalidRequest(
            f"The prompt is too long: more than the {MOST_TOKENS:,} tokens that one request may "
            "have, which is beyond any model's maximum context length.",
            code="context_length_exceeded",
        )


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
        """A copy that reads special tokens as text, since that cannot be asked of a single call."""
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

    llama.cpp's own tokenizers are not exact: its WordPiece differs on Korean and Hindi.
    """

    def __init__(self, model: Model, chat_template: str | None = None) -> None:
        self.vocab = vocab = model.vocab
        definition = model.header.read_tokenizer()
        self._original = _Original(definition) if definition else None
        self._ids = list(range(vocab.size))
        """Lists of tokens share these objects, which makes them a fifth of the size."""

        around = vocab.tokenize("", add_special=True, parse_special=False)
        self.opening = around[:1] if vocab.adds_bos or vocab.word_pieces else []
        self.closing = around[len(self.opening) :]

        # An added token is a marker only if the template uses it. Others (`<table>`) are text.
        written = f"{chat_template} {_WRITTEN_BY_CORRAL}" if chat_template else ""
        templated = {
            token
            for token in vocab.user_defined
            if (text := self.text_of(token).strip()) and text in written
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
        if not (original := self._original):
            return self._tokenize(text, parse_special)
        return self._in_pieces(
            text, lambda piece: self.checked(original.encode(piece, parse_special), None)
        )

    def _tokenize(self, text: str, parse_special: bool = False) -> list[int]:
        encode = partial(self.vocab.tokenize, add_special=False, parse_special=parse_special)
        return self._in_pieces(text, encode)

    def _in_pieces(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        tokens: list[int] = []
        for more in tokenize_in_pieces(text, encode):
            tokens += map(self._ids.__getitem__, more)
            check_token_count(len(tokens))
            stop_if_cancelled()
        return tokens

    def decode(self, tokens: list[int]) -> str:
        self.check_spelling(self.checked(tokens, "tokens"), "tokens")
        return self.vocab.detokenize(tokens)

    def check_spelling(self, tokens: Sequence[int], param: str) -> None:
        """Refuse tokens that spell a longer text than any request could bring."""
        if (size := sum(map(len, map(self.vocab.piece, tokens)))) > 4 * MOST_CHARACTERS:
            message = f"The tokens spell {size:,} bytes, over the limit of {4 * MOST_CHARACTERS:,}."
            raise InvalidRequest(message, param=param)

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
            check_token_count(len(tokens))
        return tokens

    def encode_exactly(self, text: bytes) -> list[int]:
        """Tokens for plain text in the midst of a reply: they spell it, and nothing more."""
        check_text(text)
        # Grammars call this from the engine's threads, and only llama.cpp's tokenizer allows that.
        # After a line break, SentencePiece adds no space of its own.
        for lead in ("", "\n"):
            tokens = self._plain(lead + text.decode(errors="replace"), self._tokenize)
            if (start := self._start_of_suffix(tokens, text)) is not None:
                return tokens[start:]
        return self.vocab.spell(text)

    def _start_of_suffix(self, tokens: list[int], text: bytes) -> int | None:
        """The index from which `tokens` spell exactly `text`, if there is one."""
        start, unspelt = len(tokens), len(text)
        while unspelt and start:
            start -= 1
            if not text.endswith(piece := self.vocab.piece(tokens[start]), 0, unspelt):
                return None
            unspelt -= len(piece)
        return None if unspelt else start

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
                    f"{self.vocab.size - 1}. /tokenize gives this model's ids.",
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
