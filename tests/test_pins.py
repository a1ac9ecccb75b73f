"""constraints.txt, which `scripts/pin` writes, against pyproject.toml."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]


def test_every_dependency_is_pinned_to_a_version_that_the_project_allows():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    assert [pin for pin in pins if pin.url] == []
    versions = {pin.name: str(pin.specifier).removeprefix("==") for pin in pins}

    file = tomllib.loads((ROOT / "pyproject.toml").read_text())
    groups = file["project"]["optional-dependencies"] | file["dependency-groups"]
    for wanted in map(Requirement, sum(groups.values(), file["project"]["dependencies"])):
        if (name := canonicalize_name(wanted.name)) != "corral":
            assert name in versions, "run scripts/pin"
            assert versions[name] in wanted.specifier, "run scripts/pin"
