"""Remembering which prompts were sent to a worker, and so are probably in its cache.

The front has no tokens, so it hashes a prompt's text in blocks. It keeps none of the text.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from corral.fair_cache import FairCache
from corral.protocol import AnyJob, Generate
from corral.protocol.values import Infill, Prompt, Rendered
from corral.text.markers import MEDIA_PLACE

MOST_BLOCKS = 2**15
"""How many blocks are remembered for each worker, which is a few hundred conversations."""
_SMALLEST_BLOCK, _PARTS = 16, 32
_MOST_CHARACTERS = 2**22
_CHARACTERS_PER_TOKEN = 4
_OPENING_CHARACTERS = 24
"""About this much of a prompt's end opens the reply, and the next turn may not repeat it."""


class Block(NamedTuple):
    key: int
    """A hash of the cache scope, the adapters, and the prompt up to this block's end."""
    end: int
    """The length of that prefix, in characters."""


class Match(NamedTuple):
    block: Block
    ended_job: int | None
    """The last job whose prompt ended at this block, unless a prompt has gone on from there."""


class HashedPrompt:
    """A block is a 32nd of all that comes before it, so that a long prompt has few of them.

    Where a prompt ends inside a block, that block is cut into 32 parts. They tell apart
    conversations that differ only in a short question after long instructions.
    """

    def __init__(self, job: AnyJob) -> None:
        self._content: str | list[int] = ""
        self.start = Block(0, 0)
        if isinstance(job, Generate) and job.cache_scope is not None and job.prompts:
            self._content = _content_of(job.prompts[0])
            self.start = Block(hash((job.cache_scope, job.adapters)), 0)
        self._width = 1 if isinstance(self._content, str) else _CHARACTERS_PER_TOKEN
        self._length = min(len(self._content) * self._width, _MOST_CHARACTERS)
        self.blocks = list(self._cut(self.start, _part_of, self._length))

    def parts_after(self, block: Block) -> list[Block]:
        whole = _part_of(block.end)
        limit = min(block.end + whole - 1, self._length)
        return list(self._cut(block, lambda _: _part_of(whole), limit))

    def _cut(self, after: Block, size_at: Callable[[int], int], limit: int) -> Iterator[Block]:
        key, start = after
        while (end := start + size_at(start)) <= limit:
            piece = self._content[start // self._width : end // self._width]
            key, start = hash((key, piece if isinstance(piece, str) else tuple(piece))), end
            yield Block(key, end)


class PrefixHistory:
    def __init__(self) -> None:
        self._blocks = FairCache[int, Match](MOST_BLOCKS)

    def match(self, prompt: HashedPrompt) -> Match:
        """The longest prefix of `prompt` that is known."""
        if not (found := self._last_known(prompt.blocks)):
            return Match(prompt.start, None)
        return self._last_known(prompt.parts_after(found.block)) or found

    def record(self, prompt: HashedPrompt, job: AnyJob) -> None:
        if not prompt.blocks:
            return
        *passed, last = prompt.blocks + prompt.parts_after(prompt.blocks[-1])
        earlier = self.match(prompt)
        if earlier.block != last:
            passed.append(earlier.block)
        for block in passed:
            self._blocks.put(block.key, Match(block, None), job.caller)
        if earlier.block != last or earlier.ended_job is not None:
            self._blocks.put(last.key, Match(last, job.id), job.caller)

    def _last_known(self, blocks: list[Block]) -> Match | None:
        return next(filter(None, (self._blocks.get(each.key) for each in reversed(blocks))), None)


def _part_of(length: int) -> int:
    return max(_SMALLEST_BLOCK, length // _PARTS)


def _content_of(prompt: Prompt) -> str | list[int]:
    match prompt:
        case Rendered(text, media, boundaries):
            text = text[: boundaries[-1] if boundaries else -_OPENING_CHARACTERS]
            # Their sizes tell pictures apart well enough, and cost no pass over their bytes.
            return MEDIA_PLACE.sub(lambda place: f"<{len(media[int(place[1])].data)}>", text)
        case Infill(prefix, _, files):
            return "".join(text for _, text in files) + prefix
        case _:
            return prompt
