"""The parts of request bodies that several dialects take, most of them in OpenAI's shape."""
