"""corral's own routes for operators: status, metrics, and loading and unloading models."""
