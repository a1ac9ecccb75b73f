"""Pictures and sounds as requests carry them."""

import base64
from typing import Literal

from corral.errors import InvalidRequest
from corral.protocol import Media


def media_from(kind: Literal["image", "audio"], given: str, param: str) -> Media:
    """`given` is base64, a data URL or an HTTP URL. What it holds decides its format."""
    if given[:8].lower().startswith(("http://", "https://")):
        return Media(kind, b"", param, url=given)
    encoded = given.partition(";base64,")[2] if given.startswith("data:") else given
    try:
        # Line breaks, the URL-safe letters and missing padding all occur in real clients' base64.
        letters = "".join(encoded.split()).rstrip("=")
        data = base64.b64decode(letters + "=" * (-len(letters) % 4), b"-_", validate=True)
    except ValueError:
        data = b""
    if not data:
        message = f"{param} must be base64, a base64 data URL or an HTTP URL."
        raise InvalidRequest(message, param=param, code=f"invalid_{kind}")
    return Media(kind, data, param)
