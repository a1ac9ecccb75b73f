"""What one choice's next tokens may be, from all of the sources that can tell."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from corral.backends.llama.batch import Floats
from corral.engine.drafts.chances import MOST_GUESSES, MovingAverage, contenders, guesses_of
from corral.engine.drafts.lookup import EarlierReplies, Lookup
from corral.engine.drafts.recycling import LONGEST_CONTEXT, Predictions, favoured
from corral.engine.drafts.tree import Draft, Guesses, Path, likeliest, with_guess
from corral.engine.generate.constraint import Constraint, Lookahead
from corral.engine.generate.sampling import Sampler
from corral.engine.sequence import Sequence

SURE = 0.8
"""A guess this likely is not worth asking a further source about."""

_USUAL_MENDING, _USUAL_RECYCLED_HITS = 0.66, 0.45
_PRIOR_WEIGHT = 12
"""A usual rate counts as this many observations of a new reply."""
_NOISE_SHARE, _SHARPNESS = 0.62, 1.15
"""A draft model's scores are tuned by these, since its logits only resemble the served model's."""
_HIGHEST_PROBABILITY = 0.98


class _Replaced(NamedTuple):
    """The best guess before the draft model was asked, and the model's own."""

    old: int | None
    new: int
    probability: float


@dataclass
class History:
    """What one cache scope's replies have taught."""

    predictions: Predictions = field(default_factory=Predictions)
    replies: EarlierReplies = field(default_factory=EarlierReplies)


@dataclass(eq=False)
class Guesser:
    """A step's guesses follow `begin`, and `end` learns from how they fared."""

    sequence: Sequence
    lookup: Lookup
    history: History
    sampler: Sampler
    constraint: Constraint | None
    endings: Collection[int]

    def __post_init__(self) -> None:
        self.mending = MovingAverage(_USUAL_MENDING, _PRIOR_WEIGHT)
        """How often the draft model's best guess is right where that of the others is wrong."""
        self._overconfidence = MovingAverage(0.0, _PRIOR_WEIGHT)
        self._recycled_first: Guesses = {}
        """This step's recycled guesses at the next token, as the table gave them."""
        self._recycled_hits, self._recycled_promise = (
            MovingAverage(_USUAL_RECYCLED_HITS, _PRIOR_WEIGHT) for _ in range(2)
        )
        self._replaced: dict[Path, _Replaced] = {}
        self._latest_logits: Floats | None = None
        self._guesses: dict[Path, Guesses] = {}
        self._lookaheads: dict[Path, Lookahead] = {}
        self._context: Path = ()
        self._recycles = False
        self.room = 0
        """The most tokens that a path may have in this step."""

    def begin(self, room: int, *, recycles: bool) -> None:
        self.room, self._recycles = room, recycles
        self._guesses, self._replaced, self._recycled_first = {}, {}, {}
        self._lookaheads = {(): self.constraint.lookahead()} if self.constraint else {}
        self._context = tuple(self.sequence.tokens[-LONGEST_CONTEXT:])
        self.lookup.search()

    def guess(self, path: Path) -> Guesses:
        """A path may be asked about only after the one that it continues."""
        if path not in self._guesses:
            self._guesses[path] = self._cheap_guesses(path) if len(path) < self.room else {}
        return self._guesses[path]

    def take_model_logits(self, path: Path, logits: Floats) -> None:
        """Guess what follows `path` from a draft model's logits, in place of cheaper sources."""
        cheap_best = likeliest(cheap) if (cheap := self.guess(path)) else None
        self.sampler.bias.apply(logits)
        tokens = contenders(logits)
        # The sampler's own random numbers tell which of the likely tokens it will favour.
        luck = _NOISE_SHARE * self.sampler.luck(tokens, ahead=len(path))
        if guesses := self._allowed(path, guesses_of(tokens, _SHARPNESS * (logits[tokens] + luck))):
            best = likeliest(guesses)
            self._replaced[path] = _Replaced(cheap_best, best, guesses[best])
            corrected = guesses[best] - self._overconfidence.value
            guesses = with_guess(guesses, best, min(max(corrected, 0), _HIGHEST_PROBABILITY))
        self._guesses[path] = guesses

    def end(self, draft: Draft, rows: Floats, sampled: Path) -> None:
        """`rows` are the logits after the sequence as it was, and then after each of the nodes."""
        self._score_sources(sampled)
        self._latest_logits = None
        paths = [(), *(node.path for node in draft)] if self._recycles else []
        for path, logits in reversed(list(zip(paths, rows, strict=False))):
            tokens = contenders(logits)
            self.history.predictions.learn(self._context + path, guesses_of(tokens, logits[tokens]))
            if path == sampled[:-1]:
                self._latest_logits = logits.copy()

    def _score_sources(self, sampled: Path) -> None:
        if sampled and self._recycled_first:
            self._recycled_hits.note(sampled[0] in self._recycled_first)
            self._recycled_promise.note(sum(self._recycled_first.values()))
        for depth, token in enumerate(sampled):
            if replaced := self._replaced.get(sampled[:depth]):
                self._overconfidence.note(replaced.probability - (replaced.new == token))
                if replaced.old != token:
                    self.mending.note(replaced.new == token)
        if not self._replaced:
            self.mending.drift()

    def _cheap_guesses(self, path: Path) -> Guesses:
        if self._lookaheads:
            if path:
                self._lookaheads[path] = self._lookaheads[path[:-1]].after(path[-1])
            if self._lookaheads[path].leaves_no_choice:
                return self._allowed(path, {})
        looked_up = self.lookup.guess(path)
        is_sure = looked_up and looked_up[1] >= SURE
        guesses = self._recycled(path) if self._recycles and not is_sure else {}
        if looked_up and looked_up[1] > guesses.get(looked_up[0], 0):
            guesses = with_guess(guesses, *looked_up)
        return self._allowed(path, guesses)

    def _recycled(self, path: Path) -> Guesses:
        guesses = self.history.predictions.guess(self._context + path)
        if not path and self._latest_logits is not None:
            guesses = favoured(guesses, self._latest_logits, chosen=self._context[-1])
        best = sorted(guesses, key=guesses.__getitem__)[-MOST_GUESSES:]
        if not path:
            self._recycled_first = {token: guesses[token] for token in best}
        # A high temperature or a penalty makes the sampler stray from the model's predictions.
        trust = min(self._recycled_hits.value / self._recycled_promise.value, 1.0)
        return {token: trust * guesses[token] for token in best}

    def _allowed(self, path: Path, guesses: Guesses) -> Guesses:
        """The end of a reply is not drafted, since no logits are needed after it."""
        if self._lookaheads:
            guesses = self._lookaheads[path].fit(guesses)
        return {token: each for token, each in guesses.items() if token not in self.endings}
