"""Real English and real code, drawn at random from what ships with Python."""

import calendar
import inspect
import re
import shutil
import statistics
from pydoc_data.topics import topics

_WORDS = " ".join(
    paragraph
    for _, topic in sorted(topics.items())
    for paragraph in topic.split("\n\n")
    if re.match(r"[A-Z][a-z]+ ", paragraph)
).split()

_MODULES = (calendar, inspect, shutil, statistics)
_ASKS = ("Explain this", "Summarise this", "Write a story about this", "Criticise this", "Go on")


def passage(random, least, most):
    """Between `least` and `most` words, short ones being the commoner."""
    size = round(least * (most / least) ** random.random())
    start = random.randrange(len(_WORDS) - size)
    return " ".join(_WORDS[start : start + size])


def function(random):
    """A function of the standard library, of a size that people ask to have changed."""
    found = (
        member
        for module in _MODULES
        for _, member in inspect.getmembers(module, inspect.isfunction)
    )
    return random.choice([text for text in map(inspect.getsource, found) if 500 < len(text) < 1000])


def question(random):
    return {"role": "user", "content": f"{random.choice(_ASKS)}: {passage(random, 10, 40)}"}
