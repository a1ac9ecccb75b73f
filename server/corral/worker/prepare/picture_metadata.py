"""Leaving a picture's metadata out, since Pillow refuses a file for damage that viewers ignore."""

import zlib

from corral.worker.intake import stop_if_cancelled

PNG_START = b"\x89PNG\r\n\x1a\n"
_JPEG_START = b"\xff\xd8"
_JPEG_SCAN, _JPEG_COMMENT = 0xDA, 0xFE
_JPEG_APPLICATIONS = range(0xE0, 0xF0)
_ADOBE_BYTES = 16


def bare_png(data: bytes) -> bytes:
    """Keep only the chunks that affect the picture: pixels, transparency and intact EXIF."""
    view, kept, at = memoryview(data), bytearray(PNG_START), len(PNG_START)
    while at < len(data):
        stop_if_cancelled()
        chunk = view[at : at + 12 + int.from_bytes(view[at : at + 4])]
        kind, at = bytes(chunk[4:8]), at + len(chunk)
        is_good_exif = kind == b"eXIf" and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if kind[:1].isupper() or kind == b"tRNS" or is_good_exif:
            kept += chunk
    return data if len(kept) == len(data) else bytes(kept)


def without_metadata(data: bytes) -> bytes:
    """Strip a JPEG or an AVIF that could not be opened as it is."""
    if data.startswith(_JPEG_START):
        return _bare_jpeg(data)
    if data[4:8] == b"ftyp":  # An AVIF decoder passes over an item whose type it does not know.
        return data.replace(b"Exif", b"Skip", 1)
    return data


def _bare_jpeg(data: bytes) -> bytes:
    kept, at = bytearray(_JPEG_START), len(_JPEG_START)
    while at + 4 < len(data) and data[at] == 0xFF and (kind := data[at + 1]) != _JPEG_SCAN:
        stop_if_cancelled()
        segment = data[at : at + 2 + int.from_bytes(data[at + 2 : at + 4])]
        at += len(segment)
        # Adobe's segment says how the colours are coded.
        is_adobes = segment[4:9] == b"Adobe" and len(segment) >= _ADOBE_BYTES
        if is_adobes or not (kind in _JPEG_APPLICATIONS or kind == _JPEG_COMMENT):
            kept += segment
    return bytes(kept) + data[at:]
