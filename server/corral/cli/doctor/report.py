"""The facts and problems that the checks find."""

import re
import textwrap
from pathlib import Path

from corral.cli.output import print_json, print_table, printable

_WIDTH = 100


class Report:
    def __init__(self) -> None:
        self._facts: dict[str, str] = {}
        self._problems: list[str] = []

    def fact(self, name: str, *parts: object) -> None:
        """Parts that are empty or false are left out."""
        self._facts[name] = _without_user(", ".join(map(str, filter(None, parts))) or "none")

    def problem(self, text: str) -> None:
        self._problems.append(_without_user(text))

    def show(self, as_json: bool) -> None:
        if as_json:
            print_json({"facts": self._facts, "problems": self._problems})
            return
        print_table(self._facts.items())
        print("\nProblems:" if self._problems else "\nNo problems found.")
        for problem in self._problems:
            lines = textwrap.wrap(problem, _WIDTH, break_long_words=False, break_on_hyphens=False)
            print("-", printable("\n  ".join(lines)))


def _without_user(text: str) -> str:
    """The home folder's name is usually the user's."""
    return re.sub(rf"(?<![\w/]){re.escape(str(Path.home()))}(?![\w.-])", "~", text)
