"""The ratios as a bar chart in SVG, in colours that suit a light page and a dark one."""

from html import escape

_LABELS, _BARS, _ROW = 290, 380, 26
_INK, _BAR = "#768390", "#1f9e89"


def bars(ratios):
    """`ratios` maps each title to corral's speed over the peer's."""
    scale, height = _BARS / max(*ratios.values(), 2), _ROW * (len(ratios) + 1)
    parts = []
    for row, (title, ratio) in enumerate(sorted(ratios.items(), key=lambda each: -each[1])):
        top, width = row * _ROW, round(ratio * scale)
        parts += [
            f'<text x="{_LABELS - 10}" y="{top + 17}" text-anchor="end">{escape(title)}</text>',
            f'<rect x="{_LABELS}" y="{top + 4}" width="{width}" height="18" fill="{_BAR}"/>',
            f'<text x="{_LABELS + width + 6}" y="{top + 17}">{ratio:.2f}x</text>',
        ]
    level = round(_LABELS + scale)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_LABELS + _BARS + 60}" '
            f'height="{height}" font-family="sans-serif" font-size="13" fill="{_INK}">',
            *parts,
            f'<path d="M{level} 0V{height - _ROW + 4}" stroke="{_INK}" stroke-width="2"/>',
            f'<text x="{level}" y="{height - 6}" text-anchor="middle">llama-server</text>',
            "</svg>\n",
        ]
    )
