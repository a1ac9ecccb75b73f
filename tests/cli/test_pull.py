"""Names and updates, from the command line and over HTTP, with a server that goes on."""

import json
import os
import subprocess

import ollama
import pytest

from tests.programs import needs
from tests.store import tiny
from tests.support import wait_for
from tests.tiny_models import TEMPLATE, write_model
from tests.tiny_server import ask, bearer, loaded, streaming

SMALL = "ctx_size = 256\nparallel = 2\n"


def version(shell, mark):
    """A model whose template tells which version it is."""
    (folder := shell.folder / mark).mkdir()
    path = write_model(folder, "llama", template=f"{TEMPLATE}{{# {mark} #}}")
    return {"m-Q8_0.gguf": path.read_bytes()}


def served_version(server, model):
    ask(server, model)
    template = server.http.get("/props", params={"model": model}).json()["chat_template"]
    return template.split()[-2]


def own_model(gguf, more=""):
    return f'{SMALL}{more}\n[models.own]\nsource = "{gguf}"\nn_threads = 1\n'


def blobs(shell):
    return {path.resolve() for path in shell.files("hf")}


def test_a_model_keeps_its_files_until_its_last_name_goes(shell, gguf):
    shell.hub.repositories["org/m"] = version(shell, "one")
    assert shell.run("pull", "qwen3:8b=org/m", "org/m") == "qwen3:8b is ready.\n" * 2
    shell.run("cp", "qwen3:8b", "spare:latest")
    assert shell.run("pull", "third=spare") == "third is ready.\n"
    assert "it stays" in shell.run("rm", "spare")

    shell.run("pull", f"third={gguf}")
    sources = {card["name"]: card["source"] for card in shell.json("list")}
    assert sources == {"qwen3:8b": "hf.co/org/m", "third": str(gguf)}
    assert "cannot name a model" in shell.run("pull", "a b=org/m", status=1)
    shell.run("cp", "qwen3:8b", "spare")
    shell.run("rm", "org/m")
    assert ([card["name"] for card in shell.json("list")], blobs(shell)) == (["third"], set())


def test_an_update_reaches_a_running_server_and_a_failed_one_changes_nothing(shell):
    hub = shell.hub
    hub.repositories["org/a"], hub.repositories["org/b"] = (version(shell, n) for n in ("a1", "b1"))
    shell.run("pull", "pulled=org/b")
    config = f'{SMALL}drain_timeout = 2\n[models.own]\nsource = "org/a"\nn_threads = 1'
    with shell.serving(config) as server:
        hub.repositories["org/b"] |= {"README.md": b"Only this is new."}
        assert shell.run("pull", "pulled") == "pulled is ready.\n"
        before = blobs(shell)
        hub.repositories["org/b"] = {"m-Q8_0.gguf": b"PK" * 10_000}
        assert "stays as it was" in shell.run("pull", "pulled", status=1)
        assert (blobs(shell), served_version(server, "pulled")) == (before, "b1")

        hub.repositories |= {"org/a": version(shell, "a2"), "org/b": version(shell, "b2")}
        with streaming(server, "own") as lines:
            pulled = shell.json("pull", "org/a", "pulled")
            assert "error" not in next(lines)
        assert [card["updated"] for card in pulled] == [True, True]
        assert (len(blobs(shell)), blobs(shell) & before) == (2, set())
        ask(server, None)
        assert [served_version(server, name) for name in ("own", "pulled")] == ["a2", "b2"]

    hub.stop()
    assert shell.run("pull", "pulled") == "pulled is ready.\n"


def test_a_record_without_a_version_is_updated_too(shell):
    shell.hub.repositories["org/m"] = version(shell, "one")
    shell.run("pull", "org/m")
    (path,) = (shell.folder / "home").rglob("record.json")
    record = json.loads(path.read_text())
    fields = ("format", "source", "fingerprint", "parts", "projector", "downloads")
    path.write_text(json.dumps({name: record[name] for name in fields}))
    for change, outcome in (({"README.md": b"?"}, "ready"), (version(shell, "two"), "updated")):
        shell.hub.repositories["org/m"] |= change
        assert shell.run("pull", "org/m") == f"org/m is {outcome}.\n"
    assert (len(shell.hub.downloads), len(blobs(shell))) == (2, 1)


def test_an_import_is_redone_only_when_what_it_reads_has_changed(shell):
    def publish(checkpoint, **more):
        folder = checkpoint.write(shell.folder / "upload")
        shell.hub.repositories["org/m"] = {p.name: p.read_bytes() for p in folder.iterdir()} | more

    publish(tiny.QWEN2)
    (first,) = shell.json("pull", "org/m")
    (imported,) = shell.files("home")
    content = imported.read_bytes()
    publish(tiny.QWEN2.but(hidden_act="relu"))
    assert "hidden_act" in shell.run("pull", "org/m", status=1)
    publish(tiny.QWEN2, LICENSE=b"new")
    assert (shell.json("pull", "org/m"), imported.read_bytes()) == ([first], content)

    publish(tiny.QWEN2.but(max_position_embeddings=96))
    (second,) = shell.json("pull", "org/m")
    assert (second["updated"], second["n_ctx_train"]) == (True, 96)
    assert shell.hub.downloads.count("model.safetensors") == 1

    shell.hub.repositories["org/m"] |= version(shell, "ready-made")
    shell.run("pull", "org/m")
    assert (shell.files("home"), len(blobs(shell))) == ([], 1)


def test_ollamas_sdk_pulls_copies_and_deletes(shell, gguf):
    shell.hub.repositories["org/m"] = {"m-Q8_0.gguf": gguf.read_bytes() + bytes(6_000_000)}
    shell.run("pull", f"local={gguf}")
    with (
        shell.serving(own_model(gguf)) as server,
        ollama.Client(str(server.http.base_url)) as client,
    ):
        *steps, last = client.pull("hf.co/org/m:Q8_0", stream=True)
        counts = [(step.completed, step.total) for step in steps if step.digest]
        assert (last.status, counts[0][0], counts[-1][0]) == ("success", 0, counts[0][1])
        assert client.copy("hf.co/org/m:Q8_0", "gpt-4o").status == "success"
        for name in ("gpt-4o", "org/m:Q8_0"):
            ask(server, name)
        assert len(server.workers) == 2  # The other is that of `own`.
        assert client.pull("gpt-4o:latest").status == "success"
        assert client.delete("hf.co/org/m:Q8_0").status == "success"
        assert client.generate("gpt-4o", "Hi", options={"num_predict": 2}).done
        client.delete("gpt-4o")
        assert (blobs(shell), [m.model for m in client.list().models]) == (set(), ["own:latest"])

        def refusal(method, route, status, **body):
            response = server.http.request(method, f"/api/{route}", json=body)
            assert response.status_code == status, response.text
            return response.json()["error"]

        for path in (gguf, f"x={gguf}", gguf.parent, "./absent", "../x", "file:///x", "a/b:\0"):
            assert "not a Hugging Face repository" in refusal("POST", "pull", 400, model=str(path))
            refusal("DELETE", "delete", 404, model=str(path))
        for name in ("own", "local"):
            assert "not from Hugging Face" in refusal("POST", "pull", 400, model=name)
        assert "Ollama's library" in refusal("POST", "pull", 400, name="qwen3:8b")
        assert "settings name it" in refusal("DELETE", "delete", 400, model="own")
        assert "those of 'own'" in refusal("DELETE", "delete", 400, model="local")
        assert "already name" in refusal("POST", "copy", 400, source="local", destination="own")
        with pytest.raises(ollama.ResponseError, match="no such repository"):
            list(client.pull("org/absent", stream=True))

        shell.hub.repositories["org/big"], shell.hub.stalls = {"m.gguf": bytes(24 * 2**20)}, True
        with server.hanging("/api/pull", model="org/big"):
            wait_for(lambda: shell.files("hf"))
        wait_for(lambda: not shell.files("hf"))


@pytest.mark.parametrize(
    ("settings", "allowed"),
    [
        ('api_key = ["user"]', set()),
        ('api_key = ["user"]\nadmin_key = "admin"', {"admin"}),
        ('admin_key = "admin"', {"admin"}),
    ],
)
def test_a_server_with_any_key_changes_its_store_only_for_the_admin(shell, gguf, settings, allowed):
    requests = (("POST", "pull"), ("POST", "copy"), ("DELETE", "delete"))
    body = {"model": "absent", "source": "absent", "destination": "other"}
    with shell.serving(own_model(gguf, settings) + "load_on_startup = false") as server:
        for key in ("user", "admin"):
            for method, route in requests:
                reply = server.http.request(method, f"/api/{route}", json=body, headers=bearer(key))
                assert reply.status_code in ((400, 404) if key in allowed else (401, 403))


def test_a_store_that_cannot_be_written_keeps_its_names_and_its_path_to_itself(shell, gguf):
    shell.run("pull", f"local={gguf}")
    shell.run("cp", "local", "spare")
    (shell.folder / "home/models/names.draft").mkdir()
    body = {"model": "spare", "source": "local", "destination": "other"}
    with shell.serving(own_model(gguf) + "load_on_startup = false") as server:
        for method, route in (("POST", "copy"), ("DELETE", "delete")):
            reply = server.http.request(method, f"/api/{route}", json=body)
            message = "The server cannot use its store of models: Is a directory."
            assert (reply.status_code, reply.json()["error"]) == (503, message)
    assert [card["name"] for card in shell.json("list")] == ["local", "spare"]


def test_run_pulls_what_is_missing_and_stop_unloads_it(shell, gguf):
    shell.hub.repositories["org/m"] = version(shell, "one")
    with shell.serving(own_model(gguf, 'admin_key = "admin"')) as server:
        shell.run("run", "mine=org/m", "Hi")
        assert loaded(server) == {"own", "mine"}
        assert "admin key" in shell.run("stop", "mine", status=1)
        admin = {"CORRAL_ADMIN_KEY": "admin", "CORRAL_API_KEY": "other"}
        assert "does not exist" in shell.run("stop", "mine", "absent", status=1, env=admin)
        assert loaded(server) == {"own", "mine"}
        assert shell.run("stop", "mine", "own", env=admin) == "mine is stopped.\nown is stopped.\n"
        assert loaded(server) == set()
    assert [card["name"] for card in shell.json("list")] == ["mine"]


@needs("ollama")
@pytest.mark.may_skip
def test_the_ollama_command(shell, gguf):
    shell.hub.repositories["org/m"] = {"m-Q8_0.gguf": gguf.read_bytes() + bytes(6_000_000)}
    with shell.serving(own_model(gguf)) as server:
        variables = os.environ | {"OLLAMA_HOST": str(server.http.base_url), "HOME": shell.folder}

        def run(*arguments, status=0):
            command = ["ollama", *arguments]
            done = subprocess.run(command, env=variables, input="", capture_output=True, text=True)
            assert done.returncode == status, done.stderr
            return done.stdout + done.stderr

        assert "success" in run("pull", "hf.co/org/m")
        run("cp", "hf.co/org/m", "mine")
        ask(server, "mine")
        run("stop", "mine")
        assert loaded(server) == {"own"}
        run("rm", "mine", "hf.co/org/m")
        assert blobs(shell) == set()
        run("run", "hf.co/org/m:Q8_0", "Hi")
        assert "`corral stop own`" in run("stop", "own", status=1)
        assert "settings name it" in run("rm", "own", status=1)
        assert "aliases" in run("cp", "own", "other", status=1)
        assert "Ollama's library" in run("pull", "qwen3:8b", status=1)
