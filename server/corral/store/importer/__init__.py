"""Safetensors checkpoints to standard GGUF files, without torch or transformers."""
