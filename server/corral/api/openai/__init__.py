"""OpenAI's API."""

from . import chat, completions, decisions, embeddings, models, render, rerank, speech
from .batches import files
from .batches import routes as batch_routes
from .responses import routes as responses
from .transcriptions import routes as transcriptions

ROUTES = (
    *(chat, completions, responses, embeddings, rerank, speech, decisions, models, render),
    *(transcriptions, files, batch_routes),
)
