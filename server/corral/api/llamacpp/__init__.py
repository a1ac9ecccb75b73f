"""The routes of llama.cpp's own server."""
