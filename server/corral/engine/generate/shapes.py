"""How much of the prompts a step takes on, and how a step is cut into calls."""

from corral.engine.sequence import Chunk

TILE = 64
"""From this many tokens in a call, CPU attention uses its much faster tiled kernel."""
STREAMING_SECONDS = 0.25
"""How long prompts may hold up the sequences that are generating."""
QUIET_SECONDS = 1.0
"""How long they may hold up newcomers and cancellations when none is."""


class PromptBudget:
    """Turns a limit in seconds into one in tokens, by the pace of recent prompt calls."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._seconds_per_token = QUIET_SECONDS / (2 * TILE)

    def tokens(self, streaming: bool) -> int:
        # One tile alone costs a fifth more for each token, so a slow model stretches to two.
        two_tiles = min(2 * TILE * self._seconds_per_token, QUIET_SECONDS)
        seconds = max(STREAMING_SECONDS, two_tiles) if streaming else QUIET_SECONDS
        tiles = max(1, round(seconds / self._seconds_per_token / TILE))
        return min(tiles * TILE, self._most)

    def observe(self, tokens: int, seconds: float) -> None:
        if tokens >= TILE:  # A smaller call's time is mostly that of reading the weights.
            self._seconds_per_token += (seconds / tokens - self._seconds_per_token) / 2


def split_calls(chunks: list[Chunk]) -> list[list[Chunk]]:
    """Group a step's chunks into calls.

    In a call of mixed shapes every token attends over the cells of all its sequences. That
    costs less than a second pass over the weights only while those cells are few.
    """
    media = [chunk for chunk in chunks if chunk.sequence.span_at(chunk.start)]
    singles = [chunk for chunk in chunks if chunk.size == 1 and chunk not in media]
    prompts = [chunk for chunk in chunks if chunk.size > 1 and chunk not in media]
    return [call for call in (singles, prompts) if call] + [[chunk] for chunk in media]
