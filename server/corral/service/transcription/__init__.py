"""Transcribing a file: decoding it, cutting it at pauses, and giving its windows to a model."""
