"""Sources are in `corral.config.sources`."""

from corral.config.sources import LATEST, Folder

__all__ = ["LATEST", "Folder"]
