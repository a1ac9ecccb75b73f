"""Telling whether a text repeats itself."""

import zlib


def compression_ratio(text: str) -> float:
    return len(encoded := text.encode()) / len(zlib.compress(encoded))
