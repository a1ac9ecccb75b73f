"""Ollama's API."""

from . import embedding, generation, models, store

ROUTES = generation, embedding, models, store
