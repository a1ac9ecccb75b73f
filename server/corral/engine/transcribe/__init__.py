"""Transcribing windows of sound with Whisper, many at a time."""
