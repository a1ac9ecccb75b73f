"""The tokens that end a reply's reasoning once its budget is spent."""

from corral.protocol import ReasoningRules
from corral.worker.prepare.tokenizer import Tokenizer


def closing_tokens(tokenizer: Tokenizer, rules: ReasoningRules) -> list[int]:
    """The client's words stay text, while the template's closing has its markers."""
    words = tokenizer.encode_exactly(rules.closing_words.encode())
    return words + tokenizer.encode_reply(rules.closing)
