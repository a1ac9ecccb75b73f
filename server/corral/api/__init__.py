"""HTTP: the app, its middleware, and a thin translation for each API dialect."""
