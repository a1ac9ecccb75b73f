"""corral's own routes for operators: status, metrics, usage, reloading, and loading models."""

from . import metrics, models, reload, status, usage

ROUTES = models, reload, status, metrics, usage
