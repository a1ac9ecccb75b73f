"""Rendering a conversation with a model's chat template, so that nothing is refused or lost."""
