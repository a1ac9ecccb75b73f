"""OpenAI's API."""

from . import chat, completions, decisions, embeddings, models, render, rerank, speech
from .responses import routes as responses

ROUTES = chat, completions, responses, embeddings, rerank, speech, decisions, models, render
