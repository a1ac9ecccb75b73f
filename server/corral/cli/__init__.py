"""The `corral` command. `main` lists the commands, and each is a function in a module here."""
