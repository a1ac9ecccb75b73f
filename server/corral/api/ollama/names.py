"""Ollama's names for models, which have a tag: `name` and `name:latest` are the same."""

from corral.pool.models import Pool

_LATEST = ":latest"


def served_name(pool: Pool, asked: str) -> str:
    spellings = (asked, asked.removesuffix(_LATEST), asked + _LATEST)
    return next((name for name in spellings if name and pool.find(name)), asked)


def tagged_name(served: str) -> str:
    """Front ends add the tag to a name before they look for it in the list of models."""
    return served if ":" in served else served + _LATEST
