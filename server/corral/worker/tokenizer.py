"""From a request's text to tokens."""

from itertools import groupby

import tokenizers

from corral.errors import InvalidRequest
from corral.llama.model import Model
from corral.markers import ESCAPE, Markers, unescape


class Tokenizer:
    """Uses the model's original tokenizer where the file carries it, as corral's imports do.

    llama.cpp's own are close copies: its WordPiece, for one, differs on Korean and Hindi.
    """

    def __init__(self, model: Model, chat_template: str | None = None) -> None:
        self.vocab = vocab = model.vocab
        self._original: tokenizers.CompiledTokenizer | None = None
        if definition := model.metadata("tokenizer.huggingface.json"):
            self._original = tokenizers.Tokenizer.from_str(definition).compile()

        around = vocab.tokenize("", add_special=True, parse_special=False)
        self.opening = around[:1] if vocab.adds_bos or vocab.word_pieces else []
        self.closing = around[len(self.opening) :]

        # Some added tokens are only text (`<table>`, runs of spaces). The template tells which not.
        templated = {
            token
            for token in vocab.user_defined
            if (text := self.text_of(token).strip()) and text in (chat_template or "")
        }
        self._marker_tokens = vocab.control | templated
        self.markers = {
            text: token not in templated
            for token in self._marker_tokens | vocab.unknown
            if len(text := self.text_of(token)) > 1
        }
        self._markers = Markers(self.markers)

    def text_of(self, token: int | None) -> str:
        return "" if token is None else self.vocab.piece(token).decode(errors="replace")

    def encode(self, text: str, *, parse_special: bool) -> list[int]:
        if not self._original:
            return self.vocab.tokenize(text, add_special=False, parse_special=parse_special)
        encoding = self._original.encode(
            text,
            add_special_tokens=False,
            encode_special_tokens=not parse_special,
            padding=None,
            truncation=None,
        )
        return self.checked(encoding.ids, None)

    def encode_rendered(self, text: str) -> list[int]:
        """Tokenize a rendered conversation, in which only the template's markers count."""
        if ESCAPE not in text:
            return self.encode(text, parse_special=True)
        tokens: list[int] = []
        for escaped, parts in groupby(self._markers.split(text), key=lambda part: ESCAPE in part):
            run = "".join(parts)
            if escaped:
                tokens += self._encode_plain(unescape(run))
            else:
                tokens += self.encode(run, parse_special=True)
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

    def _encode_plain(self, text: str) -> list[int]:
        """Tokenizers match some markers even when told not to. Those are spelt out instead."""
        tokens: list[int] = []
        added = b""
        for token in self.encode(text, parse_special=False):
            is_marker = token in self._marker_tokens
            if is_marker or added:
                tokens += self.vocab.spell(self.vocab.piece(token).removeprefix(added))
            else:
                tokens.append(token)
            added = b" " if is_marker and self._adds_space_after(token) else b""
        return tokens

    def _adds_space_after(self, marker: int) -> bool:
        """SentencePiece starts the text after a marker with a space that nobody wrote."""
        tokens = self.encode(self.text_of(marker) + "a", parse_special=False)
        return b"".join(map(self.vocab.piece, tokens)).endswith(b" a")
