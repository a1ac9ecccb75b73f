"""Pictures and sounds as requests carry them."""

import base64
import string
from typing import Literal

from corral.errors import InvalidRequest
from corral.protocol import Media

_SPACE = string.whitespace.encode()


def media_from(kind: Literal["image", "audio"], given: str, param: str) -> Media:
    """`given` is base64, a data URL or an HTTP URL. What it holds decides its format."""
    if given[:8].lower().startswith(("http://", "https://")):
        return Media(kind, b"", param, url=given)
    encoded = given.partition(";base64,")[2] if given.startswith("data:") else given
    try:
        # Line breaks, the URL-safe letters and missing padding all occur in real clients' base64.
        letters = encoded.encode().translate(None, _SPACE).rstrip(b"=")
        data = base64.b64decode(letters + b"=" * (-len(letters) % 4), b"-_", validate=True)
    except ValueError:
        data = b""
    if not data:
        message = f"{param} must be base64, a base64 data URL or an HTTP URL."
        raise InvalidRequest(message, param=param, code=f"invalid_{kind}")
    return Media(kind, data, param)
