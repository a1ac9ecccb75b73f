"""OpenAI's API."""

from . import chat, completions, decisions, embeddings, models, render, rerank, speech
from .batches import files
from .batches import routes as batch_routes
from .responses import routes as responses

ROUTES = (
    *(chat, completions, responses, embeddings, rerank, speech, decisions, models, render),
    *(files, batch_routes),
)
