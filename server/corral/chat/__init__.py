"""From a conversation to a prompt. Pure: no model, no I/O."""
