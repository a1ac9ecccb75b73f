"""The routes of llama.cpp's own server."""

from . import adapters, completion, embedding, info, props, states, template, tokens

ROUTES = tokens, completion, embedding, template, props, info, adapters, states
