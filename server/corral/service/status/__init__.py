"""What the server is doing, and how long that takes."""
