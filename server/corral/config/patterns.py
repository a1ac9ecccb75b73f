"""Patterns for the names of models, in which `*` stands for any text."""

import glob
from fnmatch import fnmatchcase


def matches(pattern: str, name: str) -> bool:
    return fnmatchcase(name, "*".join(map(glob.escape, pattern.split("*"))))
