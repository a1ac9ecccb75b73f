"""Reading JSON schemas as far as the tool formats need to. llguidance enforces them."""

MOST_CHARACTERS = 2**19
"""The longest schema or grammar that is compiled."""
MOST_PROPERTIES = 5000
"""OpenAI's limit for one schema. The time to compile grows with the square of their number."""
