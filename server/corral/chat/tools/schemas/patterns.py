"""A string's `pattern` or `format` as a regular expression for the whole of its unquoted text."""

import re
import warnings

_HEX = "[0-9a-fA-F]"
_DATE = "[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|[12][0-9])|(0[13-9]|1[0-2])-30|(0[13578]|1[02])-31)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_CLOCK})"
_SPAN = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DAYS = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_BYTE = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_WORD = "[a-zA-Z0-9!#$%&'*+=?^_`{|}~-]+"
_PLAIN = f"([a-zA-Z0-9._~!$&'()*+,;=-]|%{_HEX}{{2}})"
_STEP = f"({_PLAIN}|[:@])"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(most: int) -> str:
    return f"({_GROUP}(:{_GROUP}){{0,{most - 1}}})?" if most else ""


def escape_regex(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$#&~/-]", r"\\\g<0>", text)


def uuid_pattern(version: str = _HEX, variant: str = _HEX) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P({_DAYS}({_SPAN})?|{_SPAN}|[0-9]+W)",
    "email": rf"{_WORD}(\.{_WORD})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_BYTE}(\.{_BYTE}){{3}}",
    "ipv6": "|".join(
        [f"{_GROUP}(:{_GROUP}){{7}}", *(f"{_groups(n)}::{_groups(7 - n)}" for n in range(8))]
    ),
    "uuid": uuid_pattern(),
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:(\/\/(({_PLAIN}|:)*@)?({_PLAIN}*|\[::1\])(:[0-9]*)?"
    rf"(\/{_STEP}*)*|\/?({_STEP}+(\/{_STEP}*)*)?)(\?({_STEP}|[\/?])*)?(#({_STEP}|[\/?])*)?",
}
"""The formats that llguidance knows."""

_ESCAPE = r"\\[dwsDWSnrt!-/:;=?@\[-^`{-~]"
_PIECE = re.compile(
    rf"(?:{_ESCAPE}|\[\^?(?:(?!&&|--|~~)(?:{_ESCAPE}|[^\\\[\]\n]))+\]|[^\\\[\](){{}}*+?|^$\n]|\))"
    r"(?:[*+?]|\{[0-9]{1,3}(?:,[0-9]{0,3})?\})?\??|\((?:\?:)?|[|^$]"
)
"""The syntax that means the same in JSON Schema's dialect and in llguidance's."""
_ASCII = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", "/": r"\/"}
_MOST_CHARACTERS = 500


def whole_match(pattern: object) -> str | None:
    """The pattern for a whole text, or None unless it is so plain that it is sure to compile."""
    if not isinstance(pattern, str) or len(pattern) > _MOST_CHARACTERS or not _compiles(pattern):
        return None
    pieces = _PIECE.findall(pattern)
    if "".join(pieces) != pattern or re.search(r"\[\^.*\\[DW]", pattern):
        return None
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in pieces:
        depth += piece.startswith("(") - piece.startswith(")")
        if depth > 8:
            return None
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(re.sub(r"\\.|/", lambda m: _ASCII.get(m[0], m[0]), piece))
    for branch in branches:
        branch[:] = branch[1:] if branch[:1] == ["^"] else ["(?s:.*)", *branch]
        branch[:] = branch[:-1] if branch[-1:] == ["$"] else [*branch, "(?s:.*)"]
        if not branch or {"^", "$"} & {*branch}:
            return None
    return "|".join(map("".join, branches))


def _compiles(pattern: str) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            re.compile(pattern)
    except (re.error, OverflowError, RecursionError):
        return False
    return True
