"""corral beside llama-server, over HTTP: `python -m bench --peer PATH`."""
