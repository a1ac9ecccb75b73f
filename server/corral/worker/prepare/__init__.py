"""From a command to an engine's job, off the engine's thread: tokens, grammars and media."""
