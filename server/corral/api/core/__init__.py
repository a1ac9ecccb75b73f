"""What every dialect shares: connections, keys, bodies, errors and streams."""
