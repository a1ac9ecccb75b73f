"""HTTP: the app, its guards, and a thin translation for each API dialect."""
