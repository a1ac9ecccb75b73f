"""Reading JSON schemas as far as the tool formats need to. llguidance enforces them."""

MOST_CHARACTERS = 2**19
"""The length of one schema or grammar."""
MOST_PROPERTIES = 5000
"""The properties in one schema, as at OpenAI. The time to compile grows with their square."""
