"""Where the clauses of a text end, for cutting it into pieces that are spoken."""

import re

CLOSERS = "\"'\u201d\u2019\u00bb)\\]\u300d"
"""The quotation marks and brackets that may follow a punctuation mark, for a character class."""
CLAUSE_END = re.compile(rf"([,;:.!?])[{CLOSERS}]*+(?=\s|$)|[\u2014\u3001\uff0c\uff1b\uff1a]")

_ABBREVIATION = re.compile(
    r"(?:\b(?:[^\W\dI]|Mrs?|Ms|Dr|Prof|St|Mt|Jr|Sr|No|Fig|vs|cf)|^\s*\d{1,2})\.\Z"
)


def abbreviates(text: str) -> bool:
    """Whether the full stop that `text` ends in belongs to its last word."""
    return bool(_ABBREVIATION.search(text[-16:]))
