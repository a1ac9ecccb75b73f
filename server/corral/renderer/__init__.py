"""The child process that runs `corral.chat` under limits of time and memory, and its client."""
