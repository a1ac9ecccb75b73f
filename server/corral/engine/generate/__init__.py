"""Generation: the scheduler plans a step, the runner computes it, and choices sample from it."""
