"""Embedding and reranking: inputs are batched, and each is computed in one pass."""
