"""Compiling grammars with llguidance, off the engine's thread."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from functools import partial

import llguidance
from llguidance import LLMatcher, LLParserLimits

from corral.engine.drafts.punctuation import Punctuation
from corral.engine.generate.constraint import Constraint
from corral.errors import InvalidRequest
from corral.fair_cache import FairCache
from corral.protocol import PARSER_LIMITS, Generate, Grammar
from corral.text.grammar_errors import unenforceable
from corral.worker.prepare.tokenizer import Tokenizer

_LIMITS = LLParserLimits(**PARSER_LIMITS)  # type: ignore[arg-type]
_MOST_CACHED_CHARACTERS = 2**23
_MOST_SCOPES = 256
_LEAST_CHARACTERS = 2**17
"""A compiled grammar counts as at least this large, since its lexer's tables grow with use."""


class _Vocabulary:
    """A vocabulary as llguidance asks for it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        vocab = tokenizer.vocab
        self._tokenizer = tokenizer
        self.tokens = [vocab.piece(token) for token in range(vocab.size)]
        self.eos_token_id = min(vocab.eog)
        self.special_token_ids = sorted(tokenizer.marker_tokens | vocab.unknown | vocab.eog)

    def __call__(self, text: bytes) -> list[int]:
        # An exception here would make llguidance panic. In an empty context the tokenizer belongs
        # to no job, so it raises none for a job that is cancelled or out of time.
        return Context().run(self._tokenizer.encode_exactly, text)


class Grammars:
    """Compiling needs no limits here: the renderer has compiled each grammar within its own."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Reading the vocabulary takes up to a second, which the load should not wait for.
        self._vocabulary = ThreadPoolExecutor(1).submit(self._read_vocabulary)
        self._compiled: FairCache[tuple[str, bytes], LLMatcher] = FairCache(_MOST_CACHED_CHARACTERS)
        self._punctuation = FairCache[str, Punctuation](_MOST_SCOPES)
        self._spellings = {
            marker.token: tokenizer.encode_exactly(text.encode())
            for text, marker in tokenizer.markers.items()
            if not marker.control and marker.token not in tokenizer.vocab.eog
        }

    def constraint(self, grammar: Grammar, job: Generate) -> Constraint:
        """A constraint that has read the grammar's opening. Copy it for each sequence.

        Each scope has its own compiled grammars and learnt punctuation, because a fast reply would
        reveal what another caller had asked for.
        """
        scope, new = job.cache_scope, partial(Punctuation, self._tokenizer.vocab.piece)
        if scope is None:
            return Constraint(self.matcher(grammar), self._spellings, new())
        if not (compiled := self._compiled.get((scope, grammar.key))):
            compiled, size = self._compile(grammar), max(len(grammar.definition), _LEAST_CHARACTERS)
            self._compiled.put((scope, grammar.key), compiled, job.caller, size)
        punctuation = self._punctuation.get_or_make(scope, new, job.caller)
        return Constraint(self.matcher(grammar, compiled), self._spellings, punctuation)

    def matcher(self, grammar: Grammar, compiled: LLMatcher | None = None) -> LLMatcher:
        matcher, tokenizer = (compiled or self._compile(grammar)).deep_copy(), self._tokenizer
        for token in tokenizer.encode_reply(grammar.opening):
            tokens = [token]
            # A marker that the grammar has no use for at this place is only text.
            if token in tokenizer.marker_tokens and (
                token in tokenizer.vocab.eog or not matcher.validate_tokens(tokens)
            ):
                tokens = tokenizer.encode_exactly(tokenizer.vocab.piece(token))
            if matcher.try_consume_tokens(tokens) < len(tokens):
                raise InvalidRequest(
                    "The assistant's message that is to be continued does not fit the format or "
                    "the tool call that is asked for.",
                    param="messages",
                )
        return matcher

    def _read_vocabulary(self) -> llguidance.LLTokenizer:
        wrapper = llguidance.TokenizerWrapper(_Vocabulary(self._tokenizer))
        return llguidance.LLTokenizer(wrapper, eos_token=sorted(self._tokenizer.vocab.eog))

    def _compile(self, grammar: Grammar) -> LLMatcher:
        matcher = LLMatcher(
            self._vocabulary.result(), grammar.definition, log_level=0, limits=_LIMITS
        )
        trial = matcher.deep_copy()
        trial.compute_bitmask()  # A grammar with no sentence compiles, and fails only here.
        if trial.is_error():
            raise unenforceable(grammar.param, trial.get_error())
        return matcher
