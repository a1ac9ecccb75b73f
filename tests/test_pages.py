"""The manual against the code, and against itself."""

import ast
import re
from pathlib import Path

import pytest

from corral.config.model import ModelSettings
from corral.config.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", ["architecture.md", "contributing.md"])
def test_the_modules_that_a_page_names_exist(page):
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", (ROOT / "docs" / page).read_text())
    assert paths
    folders = ROOT, ROOT / "server" / "corral"
    assert [path for path in paths if not any((each / path).exists() for each in folders)] == []


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"docs/(\S+?\.md)", PAGES[0].read_text()))
    assert listed == {page.name for page in PAGES[2:]}


def test_the_settings_in_the_manual_are_those_that_exist():
    def named(page):
        cells = re.findall(r"^\| (`.*?) \|", (ROOT / "docs" / page).read_text(), re.MULTILINE)
        return set(re.findall(r"`(\w+)`", " ".join(cells)))

    settings = {*Settings.model_fields, *ModelSettings.model_fields} - {"models"}
    assert named("configuration.md") <= settings
    assert settings - named("configuration.md") <= set(
        re.findall(r"\w+", (ROOT / "docs/api.md").read_text())
    )


def test_troubleshooting_quotes_messages_and_codes_that_exist():
    trees = (ast.parse(path.read_text()) for path in ROOT.glob("server/**/*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    literals = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))

    text = (ROOT / "docs/troubleshooting.md").read_text()
    symptoms = re.findall(r"^\| (.*?) \|", text, re.MULTILINE)
    quoted = [
        part for each in re.findall(r'"(.*?)"', "".join(symptoms)) for part in each.split("…")
    ]
    codes = re.findall(r"`(\w+)`", "".join(each for each in symptoms if re.match(r"\d{3} ", each)))
    assert quoted
    assert codes
    assert [each for each in quoted + codes if each.strip() not in literals] == []
