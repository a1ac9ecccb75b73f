"""`corral pull` and `corral rm` on the store in a folder's `home`, without a process for each."""

from corral.config.sources import parse_source
from corral.store.catalog import locate_projector
from corral.store.fetch import fetch
from corral.store.names import register, stored_model
from corral.store.removal import remove


def pull(folder, text):
    """Returns the name that the model was given."""
    source, home = parse_source(str(text), folder), folder / "home"
    path = fetch(source, home)
    return register(source, path, locate_projector(source, home), home).name


def rm(folder, name):
    remove(stored_model(name, folder / "home").folder, folder / "home")
