"""The console's one page, put together from a file for each view."""

from functools import cache
from pathlib import Path

from jinja2 import Environment, FileSystemLoader

_FOLDER = Path(__file__).parent
_SHARED_STYLES = ["base.css", "controls.css"]


@cache
def index_page() -> str:
    # The shared styles come first, so that a view's own rules override them.
    own_styles = {path.name for path in _FOLDER.glob("static/styles/*.css")} - {*_SHARED_STYLES}
    templates = Environment(loader=FileSystemLoader(_FOLDER / "page"), autoescape=True)
    return templates.get_template("index.html").render(styles=_SHARED_STYLES + sorted(own_styles))
