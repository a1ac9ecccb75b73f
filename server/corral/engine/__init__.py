"""Running jobs on a loaded model: scheduling, the prefix cache, sampling and encoding."""
