"""A user's shell, with a store and a hub of its own."""

import json
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.store.mock_hub import MockHub
from tests.support import CORRAL, environment, serve_config
from tests.tiny_models import write_model


class Shell:
    def __init__(self, folder, hub, port):
        self.folder = folder
        self.hub = hub
        self.variables = {
            "CORRAL_HOME": str(folder / "home"),
            "HF_HOME": str(folder / "hf"),
            "HF_ENDPOINT": hub.url,
            "CORRAL_PORT": str(port),
        }

    def run(self, *arguments, status=0, text="", env=None, **options):
        result = subprocess.run(
            [CORRAL, *map(str, arguments)],
            env=environment(**self.variables | (env or {})),
            cwd=self.folder,
            input=text,
            capture_output=True,
            text=True,
            **options,
        )
        assert (result.returncode, "Traceback" in result.stderr) == (status, False), result.stderr
        return result.stderr.splitlines()[-1] if status else result.stdout

    @contextmanager
    def serving(self, config, *arguments):
        """A server with the same store and hub, which the commands in the block find."""
        with serve_config(self.folder, config, *arguments, env=self.variables) as server:
            before = self.variables
            self.variables = before | {"CORRAL_PORT": str(server.http.base_url.port)}
            yield server
            self.variables = before

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options))

    def files(self, part):
        found = (self.folder / part).rglob("*")
        return [path for path in found if path.is_file() and path.stat().st_size > 10_000]


@pytest.fixture
def shell(tmp_path):
    """Its port is taken, and nothing listens on it, so it finds no server unless it starts one."""
    hub = MockHub()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield Shell(tmp_path, hub, unused.getsockname()[1])
    hub.stop()


@pytest.fixture
def gguf(tmp_path):
    return write_model(tmp_path, "llama")
