"""Running the real server, as a user would."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import httpx
import openai
import psutil

CORRAL = Path(sys.executable).with_name("corral")
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBED = "sentence-transformers/all-MiniLM-L6-v2"
RERANK = "cross-encoder/ms-marco-MiniLM-L6-v2"
HOME = Path(__file__).parents[1] / ".pytest_cache" / "corral-home"
"""Kept between runs, so that the models are imported once."""
KERNELS = HOME / "kernels"


def environment(**more):
    inherited = {name: value for name, value in os.environ.items() if "CORRAL_" not in name}
    return inherited | {"CORRAL_HOME": str(HOME)} | more


def share_kernels(home):
    """Each home folder would otherwise spend seconds on compiling its own."""
    KERNELS.mkdir(0o700, parents=True, exist_ok=True)
    home.mkdir(0o700, exist_ok=True)
    if not (home / "kernels").exists():
        (home / "kernels").symlink_to(KERNELS)


def wait_for(condition, seconds=30):
    """Polls until `condition()` is true, and returns its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def freeze(process):
    """A signal stops a process only once it is delivered, and its threads run on until then."""
    process.suspend()
    wait_for(lambda: process.status() == psutil.STATUS_STOPPED)


def _renders(process):
    try:
        return "corral.renderer" in process.cmdline()
    except psutil.Error:
        return False


@dataclass
class Server:
    process: subprocess.Popen
    log_path: Path
    http: httpx.Client
    openai: openai.OpenAI

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def workers(self):
        return [child for child in self._children if not _renders(child)]

    @property
    def renderers(self):
        return [child for child in self._children if _renders(child)]

    @property
    def _children(self):
        return psutil.Process(self.process.pid).children()

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def refusal(self, path, status=400, **body):
        """The error that the request is answered with."""
        response = self.http.post(path, json=body)
        assert response.status_code == status, response.text
        error = response.json()["error"]
        assert set(error) == {"message", "type", "param", "code"}
        return error

    def chunks(self, path, **body):
        """A stream's JSON events, which must end in [DONE]."""
        response = self.http.post(path, json=body | {"stream": True})
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        *events, done, rest = response.text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]

    @contextmanager
    def hanging(self, path, **body):
        """A client that sends a request, reads nothing, and leaves at the end of the block."""
        url = self.http.base_url
        with closing(HTTPConnection(url.host, url.port)) as connection:
            connection.request("POST", path, json.dumps(body))
            yield

    @contextmanager
    def flood(self, path, body, count, headers, timeout):
        """Requests that have been sent, and whose clients leave at the end of the block."""
        url = self.http.base_url
        with ExitStack() as stack:
            connections = [HTTPConnection(url.host, url.port, timeout) for _ in range(count)]
            for connection in connections:
                stack.enter_context(closing(connection))
                connection.request("POST", path, json.dumps(body), headers)
            yield connections

    def slots(self, model=""):
        return self.http.get("/slots", params={"model": model}).json()


@contextmanager
def serve_config(folder, text, *arguments, env=None):
    """With a config file and a home of its own in `folder`."""
    (folder / "corral.toml").write_text(text)
    home = {"CORRAL_HOME": str(folder / "home")}
    with serve("--config", folder / "corral.toml", *arguments, env=home | (env or {})) as server:
        yield server


@contextmanager
def serve(*arguments, wait=True, env=None):
    """Runs `corral serve` on a free port. With `wait`, until its models are ready."""
    with tempfile.NamedTemporaryFile() as log:
        log_path = Path(log.name)
        command = [CORRAL, "serve", "--port", "0", *map(str, arguments)]
        env = environment(**env or {})
        share_kernels(Path(env["CORRAL_HOME"]))
        process = subprocess.Popen(command, stderr=log, env=env)

        def announced():
            text = log_path.read_text()
            assert process.poll() is None, text
            return re.search(("Ready" if wait else "Listening") + r' at ([^\s"]+)["\n]', text)

        try:
            url = wait_for(announced, seconds=600)[1]
            with (
                httpx.Client(base_url=url, timeout=120) as http,
                openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
            ):
                yield Server(process, log_path, http, client)
        finally:
            process.terminate()
            process.wait()
