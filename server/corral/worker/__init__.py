"""The child process that serves one model: `python -m corral.worker`."""
