"""Log probabilities in OpenAI's shape, which Ollama and llama-server use too."""

from collections.abc import Iterable
from typing import Annotated, NotRequired, TypeAlias

import msgspec
from pydantic import GetPydanticSchema
from typing_extensions import TypedDict

from corral.protocol.reports import Candidate, ScoredToken


class Alternative(TypedDict):
    id: NotRequired[int]
    token: str
    bytes: list[int]
    logprob: float | None


class TokenLogprob(Alternative):
    top_logprobs: list[Alternative]


Logprobs: TypeAlias = list[
    Annotated[msgspec.Raw, GetPydanticSchema(lambda _, of: of(TokenLogprob))]
]
"""Each `TokenLogprob` is encoded at once, because as objects it takes five times the memory."""


def token_text(piece: bytes) -> str:
    """A token that is part of a character is written as OpenAI writes it, `bytes:\\xf0\\x9f`."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def token_logprobs(scored: Iterable[ScoredToken], *, with_ids: bool = False) -> Logprobs:
    def described(token: ScoredToken | Candidate) -> Alternative:
        piece = token.piece
        entry = Alternative(token=token_text(piece), bytes=list(piece), logprob=token.logprob)
        return {"id": token.token, **entry} if with_ids else entry

    entries = (
        {**described(token), "top_logprobs": list(map(described, token.alternatives))}
        for token in scored
    )
    return [msgspec.Raw(msgspec.json.encode(entry)) for entry in entries]
