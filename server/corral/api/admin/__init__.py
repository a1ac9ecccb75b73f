"""corral's own routes for operators: status, metrics, and loading and unloading models."""

from . import metrics, models, status

ROUTES = models, status, metrics
