"""OpenAI's four ways to give texts: a string, token ids, or a list of either."""

from typing import Annotated, TypeAlias, cast

from pydantic import Field

from corral.config.sampling import TokenId
from corral.protocol.values import Text

MOST_TEXTS = 2048

# Failing fast keeps a long list from collecting an error for each item in each wrong form.
TokenIds: TypeAlias = Annotated[list[TokenId], Field(min_length=1, fail_fast=True)]
_Several = Field(min_length=1, max_length=MOST_TEXTS, fail_fast=True)
Texts: TypeAlias = (
    str | Annotated[list[str], _Several] | TokenIds | Annotated[list[TokenIds], _Several]
)


def as_list(texts: Texts) -> list[Text]:
    single = isinstance(texts, str) or isinstance(texts[0], int)
    return cast(list[Text], [texts] if single else texts)
