"""Pictures and sounds as requests carry them."""

import base64
import io
import string
from typing import Literal

from corral.errors import InvalidRequest
from corral.protocol.values import Media

_SPACE = string.whitespace.encode()
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_STEP_CHARACTERS = 2**20


def media_from(kind: Literal["image", "audio"], given: str, param: str) -> Media:
    """`given` is base64, a data URL or an HTTP URL. The bytes decide the format, not a label."""
    if given[:8].lower().startswith(("http://", "https://")):
        return Media(kind, b"", param, url=given)
    try:
        data = _decoded(given)
    except ValueError:
        data = b""
    if not data:
        message = f"{param} must be base64, a base64 data URL or an HTTP URL."
        raise InvalidRequest(message, param=param, code=f"invalid_{kind}")
    return Media(kind, data, param)


def _decoded(given: str) -> bytes:
    """Line breaks, the URL-safe letters and missing padding all occur in real clients' base64.

    It is decoded in steps, so that a large file is not copied several times over.
    """
    start = given.index(";base64,") + len(";base64,") if given.startswith("data:") else 0
    data, rest = io.BytesIO(), b""
    for at in range(start, len(given), _STEP_CHARACTERS):
        letters = rest + given[at : at + _STEP_CHARACTERS].encode().translate(
            _URL_SAFE, _SPACE
        ).rstrip(b"=")
        whole = len(letters) - len(letters) % 4
        data.write(base64.b64decode(letters[:whole], validate=True))
        rest = letters[whole:]
    data.write(base64.b64decode(rest + b"=" * (-len(rest) % 4), validate=True))
    return data.getvalue()
