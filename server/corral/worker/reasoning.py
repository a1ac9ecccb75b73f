"""The tokens that end a reply's reasoning once its budget is spent."""

from corral.protocol import ReasoningRules
from corral.worker.tokenizer import Tokenizer


def closing_tokens(tokenizer: Tokenizer, rules: ReasoningRules) -> list[int]:
    # The client's words stay text, and must not end the reasoning before their own end.
    words = rules.closing_words.replace(rules.close, "").encode()
    return tokenizer.encode_exactly(words) + tokenizer.encode_reply(rules.close)
