"""The prefix cache: KV cells in the model's memory, and saved states in RAM and on disk."""
