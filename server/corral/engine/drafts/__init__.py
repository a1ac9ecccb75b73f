"""Speculative decoding: sources of draft tokens, and how many are worth verifying."""
