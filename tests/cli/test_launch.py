"""`corral launch`, with the real Codex and opencode, and a stand-in for Claude Code."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.programs import needs
from tests.support import CORRAL, environment
from tests.tiny_server import LAZY, serve_tiny

KEY, CTX_SIZE = "sesame", 20_480
PLAIN = "{% for m in messages %}<|turn|>{{ m.role }} {{ m.content }}</s>{% endfor %}"
CODEX_CONFIG = """\
model = "the-usual"
model_instructions_file = "short.md"
include_permissions_instructions = false
check_for_update_on_startup = false
skills.include_instructions = false
agents.enabled = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features = {apps = false, goals = false, plugins = false, remote_plugin = false}
"""
OPENCODE_CONFIG = {
    "$schema": "https://opencode.ai/config.json",
    "model": "elsewhere/the-usual",
    "share": "disabled",
    "agent": {"build": {"prompt": "Be brief.", "permission": {"*": "deny", "edit": "allow"}}},
}
OPENCODE_OFFLINE = {
    "npm_config_offline": "true",
    **{
        f"OPENCODE_DISABLE_{part}": "1"
        for part in ("AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "MODELS_FETCH")
    },
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    long = {"ctx_size": CTX_SIZE, "rope_freq_scale": 1 / 32, "parallel": 2, "template": PLAIN}
    models = {"embed": LAZY, "chat": LAZY | long | {"logit_bias": [["</s>", 4]], "seed": 1}}
    keys = f'api_key = ["{KEY}"]\nadmin_key = "admin"'
    with serve_tiny(tmp_path_factory.mktemp("launch"), models=models, top=keys) as server:
        yield server


@pytest.fixture
def launch(server, tmp_path):
    """The user has an empty home, and no variables but the server's port and keys."""

    def run(*arguments, status=0, **more):
        variables = {name: environment()[name] for name in ("PATH", "CORRAL_HOME")}
        variables |= {"HOME": str(tmp_path), "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        variables |= {"CORRAL_PORT": str(server.http.base_url.port), "CORRAL_API_KEY": KEY}
        options = {"cwd": tmp_path, "input": "", "capture_output": True, "text": True}
        done = subprocess.run(
            [CORRAL, "launch", *arguments], env=variables | more, timeout=120, **options
        )
        assert done.returncode == status, done.stderr
        return done

    return run


def written(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def was_served(server, route):
    return re.search(rf"route={route} status=200 .*key=1 .*model=chat .*generated", server.log)


def test_claude_code_gets_the_server_and_its_own_arguments(launch, server, tmp_path):
    report = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)])); exit(7)"
    written(tmp_path / "bin/claude", f"#!{sys.executable}\n{report}").chmod(0o700)
    inherited = {"ANTHROPIC_API_KEY": "real", "CLAUDE_CODE_USE_BEDROCK": "1", "no_proxy": "a.test"}
    inherited |= {"PATH": str(tmp_path / "bin"), "CORRAL_ADMIN_KEY": "admin"}
    done = launch("claude", "--", "-p", "Fix it", status=7, **inherited)

    (_, settings, *arguments), variables = json.loads(done.stdout)
    assert arguments == ["--model", "chat", "-p", "Fix it"]
    assert json.loads(settings)["env"].items() <= variables.items()
    assert KEY not in settings
    assert "admin" not in variables.values()
    assert variables.items() >= {
        ("ANTHROPIC_BASE_URL", str(server.http.base_url)),
        ("ANTHROPIC_AUTH_TOKEN", KEY),
        ("ANTHROPIC_API_KEY", ""),
        ("ANTHROPIC_DEFAULT_HAIKU_MODEL", "chat"),
        ("CLAUDE_CODE_USE_BEDROCK", ""),
        ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", str(CTX_SIZE)),
        ("no_proxy", "a.test,127.0.0.1"),
    }
    assert "claude needs about 32768" in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["bin"]


def test_what_stands_in_the_way_is_said_and_a_dry_run_shows_no_key(launch, tmp_path):
    assert "npm install -g @openai/codex" in launch("codex", status=1, PATH=str(tmp_path)).stderr
    assert "cannot chat" in launch("codex", "--dry-run", "-m", "embed", status=1).stderr
    shown = launch("opencode", "--dry-run", OPENCODE_CONFIG_CONTENT='{"theme": "own"}').stdout
    assert ('"theme": "own"' in shown, f'"context": {CTX_SIZE}' in shown) == (True, True)
    assert KEY not in shown


@needs("codex")
@pytest.mark.may_skip
def test_codex(launch, server, tmp_path):
    written(tmp_path / ".codex/short.md", "Be brief.")
    config = written(tmp_path / ".codex/config.toml", CODEX_CONFIG)
    done = launch(
        "codex", "--", "exec", "--skip-git-repo-check", "-c", "hide_agent_reasoning=true", "Hi"
    )
    assert "provider: corral" in done.stderr
    assert was_served(server, "/v1/responses")
    assert config.read_text() == CODEX_CONFIG


@needs("opencode")
@pytest.mark.may_skip
def test_opencode(launch, server, tmp_path):
    config = written(tmp_path / ".config/opencode/opencode.json", json.dumps(OPENCODE_CONFIG))
    launch("opencode", "--", "run", "Hi", **OPENCODE_OFFLINE)
    assert was_served(server, "/v1/chat/completions")
    assert config.read_text() == json.dumps(OPENCODE_CONFIG)
