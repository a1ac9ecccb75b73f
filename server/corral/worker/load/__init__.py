"""From a `Load` command to a model that is ready to serve."""
