"""Adding drafts to a step, from whichever source promises the most."""

from corral.engine.cache.prefix_cache import PrefixCache
from corral.engine.drafts.costs import (
    MOST_SEQUENCES,
    MOST_TOKENS,
    StepCosts,
    draft_lengths,
    guessing_depth,
)
from corral.engine.drafts.draft import Draft
from corral.engine.drafts.draft_model import DEEPEST, SLOTS, DraftModel
from corral.engine.generate.choice import Choice
from corral.engine.sequence import Chunk, Sequence


class Drafting:
    def __init__(self, cache: PrefixCache, costs: StepCosts, model: DraftModel | None) -> None:
        self._cache = cache
        self._costs = costs
        self._model = model
        limit = cache.memory.undo_limit
        self._longest = MOST_TOKENS if limit is None else limit
        # A recurrent state can be taken back only within one pass, which holds equal runs.
        self._most_sequences = MOST_SEQUENCES if limit is None else min(limit, 1)

    def forget(self, sequence: Sequence) -> None:
        if self._model:
            self._model.forget(sequence)

    def add_to(self, chunks: list[Chunk], choices: dict[Sequence, Choice]) -> list[Chunk]:
        singles = [chunk for chunk in chunks if chunk.size == 1]
        if not 0 < len(singles) <= self._most_sequences:
            return chunks
        drafts = self._drafts([choices[chunk.sequence] for chunk in singles])
        lengths = draft_lengths(drafts, self._costs).lengths
        needed = sum(chunk.size for chunk in chunks) + sum(lengths)
        if not any(lengths) or self._cache.live_cells + needed > self._cache.memory.cells:
            return chunks
        while self._cache.free_cells < needed:
            self._cache.evict()
        drafted = {
            chunk: chunk._replace(draft=tuple(draft.tokens[:length]))
            for chunk, draft, length in zip(singles, drafts, lengths, strict=True)
        }
        return [drafted.get(chunk, chunk) for chunk in chunks]

    def _drafts(self, choices: list[Choice]) -> list[Draft]:
        drafts = {choice: choice.draft(self._longest) for choice in choices}
        if not (model := self._model) or len(choices) > SLOTS:
            return list(drafts.values())
        odds = {c: model.acceptance(c.sequence, c.generated) for c in choices if c.draft_room}
        hopeful = [choice for choice in odds if odds[choice]]
        depth = guessing_depth(
            [odds.get(choice, 0.0) for choice in choices],
            min(self._longest, DEEPEST),
            self._costs,
            seconds_per_guess=model.seconds,
            rate_to_beat=draft_lengths(list(drafts.values()), self._costs).rate,
        )
        guesses = model.guess([choice.sequence for choice in hopeful], depth)
        for choice, guess in zip(hopeful, guesses, strict=False):
            rivals = drafts[choice], choice.draft(self._longest, guess)
            drafts[choice] = max(rivals, key=lambda draft: draft.worth)
        return list(drafts.values())
