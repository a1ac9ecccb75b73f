"""Reading a model's output as reasoning, text and tool calls, while it streams."""
