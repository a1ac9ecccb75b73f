"""Adding drafts to a step, from whichever source promises the most."""

from corral.engine.cache.prefix_cache import PrefixCache
from corral.engine.drafts import costs
from corral.engine.drafts.draft import Draft
from corral.engine.drafts.draft_model import MOST_DEPTH, SLOTS, DraftModel
from corral.engine.generate.choice import Choice
from corral.engine.sequence import Chunk, Sequence


class Drafting:
    def __init__(
        self, cache: PrefixCache, step_costs: costs.StepCosts, model: DraftModel | None
    ) -> None:
        self._cache = cache
        self._costs = step_costs
        self._model = model
        limit = cache.memory.undo_limit
        self._longest = costs.MOST_TOKENS if limit is None else limit
        # A recurrent state can be undone only within one pass, and uneven drafts need several.
        self._most_sequences = costs.MOST_SEQUENCES if limit is None else min(limit, 1)

    def add_to(self, chunks: list[Chunk], choices: dict[Sequence, Choice]) -> list[Chunk]:
        decodes = [chunk for chunk in chunks if chunk.size == 1]
        if not 0 < len(decodes) <= self._most_sequences:
            return chunks
        drafts = self._drafts([choices[chunk.sequence] for chunk in decodes])
        lengths = costs.draft_lengths(drafts, self._costs).lengths
        needed = sum(chunk.size for chunk in chunks) + sum(lengths)
        if not (any(lengths) and self._cache.make_room(needed)):
            return chunks
        drafted = {
            chunk: chunk._replace(draft=tuple(draft.tokens[:length]))
            for chunk, draft, length in zip(decodes, drafts, lengths, strict=True)
        }
        return [drafted.get(chunk, chunk) for chunk in chunks]

    def _drafts(self, choices: list[Choice]) -> list[Draft]:
        drafts = {choice: choice.draft(self._longest) for choice in choices}
        if not (model := self._model) or len(choices) > SLOTS:
            return list(drafts.values())
        rates = {c: model.acceptance(c.sequence, c.generated) for c in choices if c.draft_room}
        hopeful = [choice for choice in rates if rates[choice]]
        depth = costs.drafting_depth(
            [rates.get(choice, 0.0) for choice in choices],
            min(self._longest, MOST_DEPTH),
            self._costs,
            seconds_per_token=model.seconds_per_token,
            rate_to_beat=costs.draft_lengths(list(drafts.values()), self._costs).rate,
        )
        proposals = model.propose([choice.sequence for choice in hopeful], depth)
        for choice, proposed in zip(hopeful, proposals, strict=False):
            rivals = drafts[choice], choice.draft(self._longest, proposed)
            drafts[choice] = max(rivals, key=lambda draft: sum(draft.chances))
        return list(drafts.values())
