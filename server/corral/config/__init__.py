"""Settings: what users write in flags, variables and the config file, once it is checked."""
