"""Real English and real code, drawn at random from what ships with Python."""

import inspect
import re
from functools import cache
from importlib import import_module
from pydoc_data.topics import topics
from random import Random

_ASKS = ("Explain this", "Summarise this", "Write a story about this", "Criticise this", "Go on")
_MODULES = ("calendar", "inspect", "shutil", "statistics")
_HELD_OUT_MODULES = (
    "difflib",
    "doctest",
    "ipaddress",
    "logging",
    "mailbox",
    "smtplib",
    "turtle",
    "pickletools",
    "ast",
    "email.utils",
    "urllib.parse",
)


class Texts(Random):
    """The usual set is the language reference. The held-out one shares no text or code with it."""

    def __init__(self, seed, held_out=False):
        super().__init__(seed)
        self._words, self._functions = _material(held_out)

    def passage(self, least, most):
        """Between `least` and `most` words, short ones being the commoner."""
        size = round(least * (most / least) ** self.random())
        start = self.randrange(len(self._words) - size)
        return " ".join(self._words[start : start + size])

    def function(self):
        """One of the standard library, of a size that people ask to have changed."""
        return self.choice(self._functions)

    def question(self):
        return {"role": "user", "content": f"{self.choice(_ASKS)}: {self.passage(10, 40)}"}


@cache
def _material(held_out):
    modules = list(map(import_module, _HELD_OUT_MODULES if held_out else _MODULES))
    written = [f for f in _members(modules, inspect.isfunction) if f.__code__.co_filename[0] != "<"]
    functions = list(map(inspect.getsource, written))
    if held_out:
        owners = [*modules, *_members(modules, inspect.isclass)]
        documented = [*owners, *_members(owners, inspect.isfunction)]
        prose = dict.fromkeys(inspect.getdoc(each) or "" for each in documented)
    else:
        prose = [topic for _, topic in sorted(topics.items())]
    paragraphs = (part for text in prose for part in text.split("\n\n"))
    words = " ".join(part for part in paragraphs if re.match(r"[A-Z][a-z]+ ", part)).split()
    return words, [text for text in functions if 500 < len(text) < 1000]


def _members(owners, kind):
    found = (member for owner in owners for _, member in inspect.getmembers(owner, kind))
    return [member for member in found if member.__module__ in (*_MODULES, *_HELD_OUT_MODULES)]
