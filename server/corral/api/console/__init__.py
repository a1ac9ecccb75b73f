"""The web console: static files, which use the same routes as any other client."""
