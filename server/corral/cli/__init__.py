"""The `corral` command. `main` has the arguments, and the other modules do the work."""
