"""A server whose config file the test rewrites, and one small request in each dialect."""

import json
import subprocess
from contextlib import contextmanager

from tests.support import CORRAL, environment, serve_config
from tests.tiny_server import bearer

ADMIN = "secret-of-ops"
HI = [{"role": "user", "content": "Hi"}]
ASKS = {
    "/v1/chat/completions": {"messages": HI, "max_tokens": 3},
    "/v1/completions": {"prompt": ["a", "bc"], "max_tokens": 3, "n": 2},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/v1/messages": {"messages": HI, "max_tokens": 3},
    "/api/chat": {"messages": HI, "options": {"num_predict": 3}},
    "/completion": {"prompt": ["a", 9], "n_predict": 3},
}


def toml(settings):
    def text(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{json.dumps(k)} = {text(v)}" for k, v in value.items()) + "}"
        if isinstance(value, list):
            return f"[{', '.join(map(text, value))}]"
        return json.dumps(value, default=str)

    return "".join(f"{name} = {text(value)}\n" for name, value in settings.items())


def rewrite(server, settings):
    """The file is replaced in one step, as editors do."""
    draft = server.folder / "draft.toml"
    draft.write_text(settings if isinstance(settings, str) else toml(settings))
    draft.replace(server.folder / "corral.toml")


def reload(server, settings):
    rewrite(server, settings)
    return {kind: names for kind, names in server.post("/reload").items() if names}


@contextmanager
def serve_team(folder, settings):
    with serve_config(folder, toml(settings)) as server:
        server.folder = folder
        server.http.headers.update(bearer(ADMIN))
        yield server


def command(folder, *arguments, port):
    env = environment(CORRAL_HOME=str(folder / "home"), CORRAL_PORT=str(port))
    words = [CORRAL, *arguments, "--config", folder / "corral.toml"]
    return subprocess.run(words, env=env, capture_output=True, text=True, check=False)


def send(server, path, key=ADMIN, *, stream=False, **more):
    body = ASKS[path] | {"stream": stream} | more
    if stream and path.endswith("/completions"):
        body["stream_options"] = {"include_usage": True}
    return server.http.post(path, json=body, headers=bearer(key))


def ending(response):
    """The whole reply, or the event of a stream that has its counts."""
    assert response.status_code == 200, response.text
    lines = (line.removeprefix("data: ").strip() for line in response.text.split("\n"))
    events = [json.loads(line) for line in lines if line.startswith("{")]
    assert not any(event.get("error") for event in events), response.text
    events = [event.get("response", event) for event in events]
    return [event for event in events if "timings" in event or "eval_count" in event][-1]
