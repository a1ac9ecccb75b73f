"""The manual's examples run, and its reference tables agree with the code."""

import re
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import pytest

from corral.chat.tools.formats import CALL_FORMATS
from corral.config.model import ModelSettings
from corral.config.sampling import SamplingOptions
from corral.config.settings import Settings
from corral.protocol import Sampling
from corral.store import weight_types
from corral.store.importer.recipes import RECIPES
from tests.support import CORRAL, environment
from tests.tiny_server import serve_tiny

DOCS = Path(__file__).parents[1] / "docs"


def page(name):
    return (DOCS / f"{name}.md").read_text()


def section(name, heading):
    return page(name).partition(f"# {heading}\n")[2].partition("\n#")[0]


def rows(text):
    return [line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("| ")]


def names(text):
    return re.findall(r"`([^`]+)`", text)


def examples(name, language, server):
    text = re.sub(
        r"(localhost|127\.0\.0\.1):8080", server.http.base_url.netloc.decode(), page(name)
    )
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize("name", ["responses", "anthropic", "ollama", "rerank"])
def test_the_sdk_examples_run(starters, name):
    (example,) = examples(name, "python", starters)
    command = [sys.executable, "-c", example]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_every_route_is_in_the_manual(starters):
    manual = "".join(path.read_text() for path in DOCS.glob("*.md"))
    written = {re.sub(r"{\w+}", "{}", path) for path in re.findall(r"[` ](/[\w/{}-]+)", manual)}
    served = {
        re.sub(r"{\w+}", "{}", path) for path in starters.http.get("/openapi.json").json()["paths"]
    }
    assert served - written == set()


@pytest.mark.parametrize("name", ["api", "responses", "ollama", "llama-server"])
def test_every_listed_route_is_served(starters, name):
    listed = re.findall(r"[` ](/[\w/-]+)[`?]", "\n".join(row[0] for row in rows(page(name))))
    assert listed
    # No route takes this method, so nothing runs, and only a path that exists gets a 405.
    assert [path for path in listed if starters.http.patch(path).status_code != 405] == []


def test_the_sampling_table_has_every_field_and_its_default():
    table, defaults = "".join(row[1] for row in rows(section("api", "Sampling"))), Sampling()
    assert SamplingOptions.model_fields.keys() - names(table) == {"speculative"}
    for name, default in re.findall(r"`(\w+)` (-?[\d.]*\d)", table):
        assert getattr(defaults, name) == float(default), name
    assert tuple(names(table.partition("`samplers`")[2])) == defaults.samplers


def test_every_tool_format_is_listed_by_its_arguments():
    def plain(name):
        return re.sub(r"\W", "", name.lower())

    _, _, *table = rows(re.sub(r" \(.*?\)", "", section("tools", "Tool call formats")))
    listed = {plain(name): row[0] for row in table for name in row[1].split(", ")}
    kinds = {
        "JsonArguments": "JSON",
        "TaggedArguments": "Tags",
        "KeywordArguments": "Python",
        "QuotedArguments": "Gemma's own syntax",
    }
    assert listed == {
        plain(each.name): kinds[type(each.written.arguments).__name__] for each in CALL_FORMATS
    }


def test_every_import_is_listed():
    _, *table = rows(section("models", "Supported architectures"))
    assert {name for row in table for name in names(row[0])} == {*RECIPES, "whisper"}
    *_, direct, quantized = rows(section("models", "Quantization"))
    assert tuple(direct[1].split(", ")) == weight_types.WRITTEN_DIRECTLY
    assert tuple(quantized[1].split(", ")) == weight_types.QUANTIZED_BY_LLAMA


def test_switchers_are_sent_to_settings_that_exist():
    advice = [name for row in rows(page("switching")) for name in names(row[1])]
    settings = {n.lstrip("-").replace("-", "_") for n in advice if re.fullmatch(r"[a-z_-]+", n)}
    assert len(settings) > 30
    assert settings - Settings.model_fields.keys() - ModelSettings.model_fields.keys() == set()


def test_every_file_in_the_home_folder_is_listed_and_private(tmp_path):
    home = tmp_path / "home"
    with serve_tiny(tmp_path, "--cache-disk", "16MiB", ctx_size=512) as server:
        (model,) = (tmp_path / "chat").glob("*.gguf")
        subprocess.run([CORRAL, "pull", model], env=environment(CORRAL_HOME=str(home)), check=True)
        server.post("/v1/responses", input="Hi", max_output_tokens=16)
        server.post("/completion", prompt=[9] * 300, n_predict=1)
        server.post("/slots/0?action=save", filename="document")

    listed = [name for row in rows(page("storage")) for name in names(row[0])]
    patterns = [name.replace("NAME-HASH", "*") + "*" for name in listed]
    files = [path.relative_to(home) for path in home.rglob("*") if path.is_file()]
    assert {file.parts[0] for file in files} >= {"models", "responses.sqlite3", "state"}
    for file in files:
        assert any(fnmatch(str(file), pattern) for pattern in patterns), file
        # A private folder hides its files, but the home folder itself may be the user's own.
        assert not (home / file.parts[0]).stat().st_mode & 0o077, file
