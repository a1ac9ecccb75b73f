"""Ollama's API."""

from . import embedding, generation, models

ROUTES = generation, embedding, models
