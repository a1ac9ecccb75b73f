"""The signature of a thinking block. It proves nothing, but carries thinking that is not shown."""

import base64

_PREFIX = "corral:"


def sign(hidden: str) -> str:
    return _PREFIX + base64.b64encode(hidden.encode()).decode()


def hidden_in(signature: str) -> str:
    """Nothing, for a signature that another server made."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
