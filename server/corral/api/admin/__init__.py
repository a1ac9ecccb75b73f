"""corral's own routes for operators: status, metrics, usage, reloading, and loading models."""

from . import metrics, models, overview, reload, status, usage

ROUTES = models, overview, reload, status, metrics, usage
