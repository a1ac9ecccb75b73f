"""What a request passes on its way to a route: its connection, the log, keys and limits."""
