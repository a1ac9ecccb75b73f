"""The `reload` command."""

from corral.cli.arguments import AsJson, Config, Key, Url, settings_from
from corral.cli.client import connect, read_json
from corral.cli.output import print_json, print_table
from corral.errors import CorralError

_HEADINGS = {
    "added": "Added",
    "changed": "Changed",
    "removed": "Removed",
    "restarting": "To restart when their requests finish",
    "needs_restart": "Unchanged until the server restarts",
}


def reload(
    url: Url = None, api_key: Key = None, config: Config = None, as_json: AsJson = False
) -> None:
    """The server reads the file that it was started with. --config only helps to find it."""
    with connect(settings_from(config), url, api_key, admin=True) as client:
        report = read_json(client.post("/reload"))
    rows = [
        (f"{text}:", ", ".join(report[kind])) for kind, text in _HEADINGS.items() if report[kind]
    ]
    if as_json:
        print_json(report)
    else:
        print_table(rows or [("Nothing has changed.",)])
    if report["failed"]:
        raise CorralError(" ".join(dict.fromkeys(report["failed"].values())))
