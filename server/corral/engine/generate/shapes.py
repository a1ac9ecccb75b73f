"""How much prefill a step takes on, and how a step is cut into calls."""

from corral.engine.sequence import Chunk

TILE_TOKENS = 64
"""From this many tokens in a call, CPU attention uses its much faster tiled kernel."""
STREAMING_SECONDS = 0.25
"""Prefill may hold up the sequences that are in decode for this long."""
_QUIET_SECONDS = 1.0
"""With no sequence in decode, prefill may hold up new jobs and cancellations for this long."""


class PrefillBudget:
    """Turns a limit in seconds into one in tokens, by the pace of recent prefill calls."""

    def __init__(self, most: int) -> None:
        self._most = most
        self.seconds_per_token = _QUIET_SECONDS / (2 * TILE_TOKENS)

    def tokens(self, streaming: bool) -> int:
        # One tile alone costs a fifth more for each token, so a slow model stretches to two.
        two_tiles = min(2 * TILE_TOKENS * self.seconds_per_token, _QUIET_SECONDS)
        seconds = max(STREAMING_SECONDS, two_tiles) if streaming else _QUIET_SECONDS
        tiles = max(1, round(seconds / self.seconds_per_token / TILE_TOKENS))
        return min(tiles * TILE_TOKENS, self._most)

    def observe(self, tokens: int, seconds: float) -> None:
        if tokens >= TILE_TOKENS:  # A smaller call's time is mostly that of reading the weights.
            self.seconds_per_token += (seconds / tokens - self.seconds_per_token) / 2


def split_calls(chunks: list[Chunk], *, mixes_shapes: bool) -> list[list[Chunk]]:
    """Group a step's chunks into calls. Each span has one to itself.

    In a call of mixed shapes, ggml has every token attend over the cells of all its sequences,
    which costs more than a second pass over the weights. So unless other kernels make mixing
    free, decode and prefill have a call each.
    """
    media = [chunk for chunk in chunks if chunk.sequence.span_at(chunk.start)]
    decodes = [chunk for chunk in chunks if chunk.size == 1 and chunk not in media]
    prefills = [chunk for chunk in chunks if chunk.size > 1 and chunk not in media]
    calls = [decodes + prefills] if mixes_shapes else [decodes, prefills]
    return [call for call in calls if call] + [[chunk] for chunk in media]
