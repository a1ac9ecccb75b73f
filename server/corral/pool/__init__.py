"""The served models: from a name to a running worker."""
