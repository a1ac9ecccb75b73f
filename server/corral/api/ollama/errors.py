"""Failures in Ollama's shape."""

from corral.errors import CorralError


def error_body(error: CorralError, status: int) -> object:
    return {"error": error.message}
