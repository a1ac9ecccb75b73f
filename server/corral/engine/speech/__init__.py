"""From text to audio, in a worker. Only this package needs the `speech` extra."""
