"""From typed questions about a state to prompts, and from labels' logits to answers."""
