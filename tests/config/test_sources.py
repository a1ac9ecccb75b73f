import subprocess
import sys
from pathlib import Path

import pytest

from corral.config.sources import Folder, GgufFile, Repository, parse_source
from corral.errors import ModelError


@pytest.fixture
def base(tmp_path):
    (tmp_path / "models" / "smol").mkdir(parents=True)
    for name in (
        "a.Q8_0.gguf",
        "big-00001-of-00002.gguf",
        "big-00002-of-00002.gguf",
        "half-00001-of-00002.gguf",
        "smol/model.safetensors",
    ):
        (tmp_path / "models" / name).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("text", "tag"),
    [
        ("org/repo.v2", None),
        ("org/repo.v2:q4_k_m", "q4_k_m"),
        ("hf.co/org/repo.v2:Q8_0", "Q8_0"),
        ("hf.co/org/repo.v2:latest", None),
        ("HF.co/org/repo.v2:Latest", None),
        ("org/repo.v2:Q8_0:latest", "Q8_0"),
        ("https://huggingface.co/org/repo.v2/", None),
        ("https://huggingface.co/org/repo.v2/tree/main", None),
        ("https://huggingface.co/org/repo.v2/resolve/main/a/m.gguf?download=true", "a/m.gguf"),
    ],
)
def test_repositories(base, text, tag):
    source = parse_source(text, base)
    assert source == Repository("org/repo.v2", tag)
    assert source.default_name == ("org/repo.v2" if tag is None else f"org/repo.v2:{tag}")

    (base / "org" / "repo.v2").mkdir(parents=True)
    assert parse_source(str(source), base) == source


@pytest.mark.parametrize(
    ("text", "expected", "name"),
    [
        ("models/a.Q8_0.gguf", lambda at: GgufFile(at / "a.Q8_0.gguf"), "a.Q8_0"),
        (
            "models/big-00002-of-00002.gguf",
            lambda at: GgufFile(at / "big-00001-of-00002.gguf"),
            "big",
        ),
        ("models/a.Q8_0.gguf:latest", lambda at: GgufFile(at / "a.Q8_0.gguf"), "a.Q8_0"),
        ("models/smol:latest", lambda at: Folder(at / "smol"), "smol"),
        ("models/smol", lambda at: Folder(at / "smol"), "smol"),
        ("./models/smol/:Q4_0", lambda at: Folder(at / "smol", "Q4_0"), "smol"),
        ("~/models/smol/..", lambda at: Folder(at), "models"),
    ],
)
def test_paths(base, monkeypatch, text, expected, name):
    monkeypatch.setenv("HOME", str(base))
    source = parse_source(text, base)
    assert source == expected(base / "models")
    assert source.default_name == name
    assert parse_source(str(source), Path("/")) == source


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models/foo.gguf", "The file .*/models/foo.gguf does not exist"),
        ("./models/typo:Q4_0", "The folder .*/models/typo does not exist"),
        ("~nobody-at-all/model", "does not exist"),
        ("models/half-00001-of-00002.gguf", "half-00002-of-00002.gguf does not exist"),
        ("models/a.Q8_0.gguf:Q4_0", "served as it is"),
        ("models/smol/model.safetensors", "Name its folder"),
        ("llama3:8b", "not a GGUF file, a folder or a Hugging Face repository"),
        ("", "not a GGUF file"),
        ("https://example.com/m.gguf", "not a GGUF file"),
        ("hf.co/org/repo/tree/other", "main branch.* `hf download org/repo --revision other "),
        ("hf.co/org/repo/blob/v1.2/m.gguf", "`hf download org/repo --revision v1.2 "),
        ("org/repo@c0ffee", "`hf download org/repo --revision c0ffee "),
        ("org/repo@v2:Q8_0", "`hf download org/repo --revision v2 "),
        ("hf.co/org/repo:Q8_0@v2", "`hf download org/repo --revision v2 "),
        ("hf.co/datasets/org/repo", "not the address of a model repository"),
        ("qwen3:8b", r"Ollama's library.*search=qwen3\+8b and write qwen3:8b=ORG/REPO"),
        ("gemma3:latest", "Ollama's library.*search=gemma3 "),
        ("https://ollama.com/library/qwen3:8b", r"Ollama's library.*search=qwen3\+8b "),
        ("ollama.com/qwen3", "Ollama's library"),
        ("registry.ollama.ai/someone/coder:7b", r"Ollama's library.*search=coder\+7b "),
        ("https://example.com/m.gguf", "Download the file"),
    ],
)
def test_mistakes(base, text, message):
    with pytest.raises(ModelError, match=message):
        parse_source(text, base)


def test_the_front_process_imports_nothing_heavy():
    script = "import sys, corral.config.sources, corral.store.catalog; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "gguf", "huggingface_hub", "tokenizers", "llama_cpp"} & set(modules)
