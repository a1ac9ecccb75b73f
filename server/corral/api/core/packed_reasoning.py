"""Reasoning in a field that clients send back unread: a `signature` or `encrypted_content`.

It is neither signed nor encrypted, since the client could have asked for the text itself.
"""

import base64
from contextlib import suppress

_PREFIX = "corral:"


def pack_reasoning(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str:
    """The result is empty if another server made the field."""
    with suppress(ValueError):
        if packed.startswith(_PREFIX):
            return base64.b64decode(packed.removeprefix(_PREFIX)).decode()
    return ""
