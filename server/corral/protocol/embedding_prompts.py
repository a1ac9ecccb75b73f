"""The texts that an embedder was trained to find before its inputs, such as "query: "."""

import re

import msgspec

from corral.errors import InvalidRequest

NO_PROMPT = ""
"""The name that turns a default prompt off."""

_QUERY = ("query", "search_query", "retrieval.query", "s2p_query")
_DOCUMENT = (
    *("document", "passage", "corpus"),
    *("search_document", "retrieval.passage", "retrieval.document"),
)
_PURPOSES = (
    _QUERY,
    _DOCUMENT,
    ("classification",),
    ("clustering", "separation"),
    ("text-matching", "sts", "s2s_query"),
)
"""Each row has the names that APIs and models give to one purpose of an embedding."""


class EmbeddingPrompts(msgspec.Struct):
    """The fields are named as in sentence-transformers' `config_sentence_transformers.json`."""

    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None

    def text(self, name: str | None, param: str = "prompt_name") -> str:
        """The text of the prompt that has this name. None names the default prompt."""
        name = self.default_prompt_name if name is None else name
        if name and name not in self.prompts:
            raise self._unknown(name, param)
        return self.prompts[name] if name else ""

    def name_for(self, purpose: str, param: str) -> str | None:
        """The prompt's name for Cohere's `input_type` or Jina's `task`. None is the default."""
        if self.prompts.get(purpose):
            return purpose
        spellings = next((row for row in _PURPOSES if _plain(purpose) in map(_plain, row)), ())
        if not spellings and purpose not in self.prompts:
            raise self._unknown(purpose, param, " Any model takes query and document here.")
        for spelling in map(_plain, spellings):
            for name, text in self.prompts.items():
                if text and _plain(name) == spelling:
                    return name
        # A default prompt is usually the one for queries, and would spoil a document's vector.
        # sentence-transformers' encode_query and encode_document do not fall back on it either.
        return NO_PROMPT if spellings in (_QUERY, _DOCUMENT) or purpose in self.prompts else None

    def _unknown(self, name: str, param: str, advice: str = "") -> InvalidRequest:
        known = f"Its prompts are: {', '.join(self.prompts)}." if self.prompts else "It has none."
        message = f"{param}: this model has no prompt named {name[:64]!r}. {known}{advice}"
        return InvalidRequest(message, param=param)


def _plain(name: str) -> str:
    """EmbeddingGemma writes `Retrieval-query` for what Jina calls `retrieval.query`."""
    return re.sub(r"[._-]", "", name.lower())
