"""A model with no weights to speak of: it says whatever a grammar allows, at random."""

import re

import numpy as np
from msgspec.structs import replace

from corral.chat.grammar.check import checked
from corral.chat.memo import Memo
from corral.chat.parser.reply import join_parts
from corral.chat.tools.formats import CALL_FORMATS, REASONING
from corral.chat.tools.markup import Markup
from corral.chat.tools.notation import GAPS
from corral.engine.generate.text import TextStream
from corral.worker.prepare.grammars import Grammars
from corral.worker.prepare.tokenizer import Tokenizer
from tests.tiny_models import load_tiny

_MARKER = re.compile(r'<\|"\|>|｜DSML｜|</?[\w|｜▁:]+>|\[/?[A-Z_]+\]')
ALL_MARKERS = sorted({*_MARKER.findall(repr((CALL_FORMATS, REASONING))), "<|call|>", "<|return|>"})


class Speaker:
    def __init__(self, folder, markers):
        """With no markers, a vocabulary spells every format out of ordinary tokens."""
        self.tokenizer = Tokenizer(load_tiny(folder, "llama", markers=markers))
        self.grammars = Grammars(self.tokenizer)

    def markup(self, calls, reasoning=None):
        return Markup(calls, reasoning, self.tokenizer.markers)

    def matcher(self, unchecked, opening=""):
        grammar, _ = checked(lambda: unchecked, Memo(), unchecked)
        return self.grammars.matcher(replace(grammar, opening=opening))

    def allows(self, unchecked, text, opening=""):
        matcher, tokens = self.matcher(unchecked, opening), self.tokenizer.encode_reply(text)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def say(self, grammar, markup, random):
        """A whole reply with its markers tagged, or None if it went on too long."""
        vocab, matcher, stream = self.tokenizer.vocab, self.matcher(grammar), TextStream()
        # Free text would hardly ever spell its own end, so the format's literals are offered whole.
        literals = re.findall(r"'(.+?)'", repr((markup.calls, markup.reasoning)))
        phrases = [p.replace("\\n", "\n") for each in literals for p in GAPS.split(each)[::2] if p]
        phrases = [self.tokenizer.encode_reply(p) for p in [*phrases, *"\"'}],)", "b"]]
        tagged, text = {marker.token for marker in markup.markers.values()}, ""
        for _ in range(1500):
            if matcher.is_stopped() or (matcher.is_accepting() and random.random() < 0.1):
                assert not matcher.is_error(), matcher.get_error()
                return text + stream.flush()
            tokens = random.choice(phrases)
            if matcher.validate_tokens(tokens) < len(tokens) or random.random() < 0.3:
                allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
                tokens = [int(random.choice(allowed))]
            if tokens[0] in vocab.eog:
                continue
            assert matcher.consume_tokens(tokens), matcher.get_error()
            for token in tokens:
                piece = vocab.piece(token)
                text += (
                    stream.push_marker(piece.decode()) if token in tagged else stream.push(piece)
                )
        return None


def read(parser, text, random):
    """The parts that a parser makes of `text`, cut at random but never inside a marker token."""
    atoms = re.findall(rf"\ufdd1(?:{_MARKER.pattern})|.", text, re.DOTALL)
    parts = []
    while atoms:
        size = random.choice([1, 1, 2, 5, 40])
        parts += parser.feed("".join(atoms[:size]))
        del atoms[:size]
    return join_parts(parts + parser.feed("", last=True))
