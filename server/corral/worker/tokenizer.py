"""From a request's text to tokens."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, groupby

import tokenizers

from corral.errors import InvalidRequest
from corral.llama.model import Model
from corral.markers import ESCAPE, Markers, unescape
from corral.protocol import Marker


class Tokenizer:
    """Uses the model's original tokenizer where the file carries it, as corral's imports do.

    llama.cpp's own are close copies: its WordPiece, for one, differs on Korean and Hindi.
    """

    def __init__(self, model: Model, chat_template: str | None = None) -> None:
        self.vocab = vocab = model.vocab
        self._original: tokenizers.Tokenizer | None = None
        if definition := model.metadata("tokenizer.huggingface.json"):
            self._original = tokenizers.Tokenizer.from_str(definition)
            self._original.no_padding()
            self._original.no_truncation()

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
        if not self._original:
            return self.vocab.tokenize(text, add_special=False, parse_special=parse_special)
        self._original.encode_special_tokens = not parse_special
        # Unlike `encode`, the batch call lets the engine's thread run meanwhile.
        (encoding,) = self._original.encode_batch_fast([text], add_special_tokens=False)
        return self.checked(encoding.ids, None)

    def escape(self, text: str) -> str:
        return self._markers.escape(text)

    def encode_rendered(self, text: str) -> list[int]:
        """Tokenize a rendered conversation, in which only the template's markers count."""
        if ESCAPE not in text:
            return self.encode(text, parse_special=True)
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
        # Grammars call this from the engine's threads, and only llama.cpp's tokenizer allows that.
        encode = partial(self.vocab.tokenize, add_special=False, parse_special=False)
        # After a line break, SentencePiece adds no space of its own.
        for lead in ("", "\n"):
            tokens = self._plain(lead + text.decode(errors="replace"), encode)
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
