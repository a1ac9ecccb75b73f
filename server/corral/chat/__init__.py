"""From a conversation to a prompt, and from output to a reply. It uses no model and no I/O."""
