"""How each family of models writes tool calls, and the schemas of their arguments."""
