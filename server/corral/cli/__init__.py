"""The `corral` command. It parses arguments and holds no logic of its own."""
