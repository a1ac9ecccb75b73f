"""Building the grammar that keeps a reply to its tools and its format."""
