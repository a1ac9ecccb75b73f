"""Real English of any length, drawn at random from the Python manual that ships with Python."""

import re
from pydoc_data.topics import topics

_WORDS = " ".join(
    paragraph
    for _, topic in sorted(topics.items())
    for paragraph in topic.split("\n\n")
    if re.match(r"[A-Z][a-z]+ ", paragraph)
).split()

_ASKS = ("Explain this", "Summarise this", "Write a story about this", "Criticise this", "Go on")


def passage(random, least, most):
    """Between `least` and `most` words, short ones being the commoner."""
    size = round(least * (most / least) ** random.random())
    start = random.randrange(len(_WORDS) - size)
    return " ".join(_WORDS[start : start + size])


def question(random):
    return {"role": "user", "content": f"{random.choice(_ASKS)}: {passage(random, 10, 40)}"}
