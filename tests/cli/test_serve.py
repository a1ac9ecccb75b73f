import os
import signal
import socket
import subprocess

import gguf
import psutil
import pytest

from tests.support import CORRAL, EMBED, environment, serve, wait_for
from tests.tiny_models import write_model

ENDLESS = {"prompt": "a", "max_tokens": -1, "ignore_eos": True, "n": 100, "stream": True}


@pytest.fixture
def tiny(tmp_path):
    return write_model(tmp_path, "llama")


def failure(*arguments):
    """The last line of a start that fails, which must show no traceback."""
    command = [CORRAL, "serve", "--port", "0", *map(str, arguments)]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def test_health_is_503_until_the_models_are_ready(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}"}
        with serve("m=org/slow", wait=False, env=hub | {"HF_HOME": str(tmp_path)}) as server:
            assert server.http.get("/health").status_code == 503
            assert server.refusal("/v1/completions", 503, prompt="a")["code"] == "model_loading"
            assert server.http.get("/v1/models/m").json()["status"] == "loading"
            (download,) = wait_for(lambda: server.workers)
        assert server.process.returncode == 0
        wait_for(lambda: gone(download))


def test_a_model_that_is_here_starts_with_no_network(starters):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.setblocking(False)
        with serve(
            EMBED, env={"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}"}
        ) as server:
            assert server.http.get("/health").json() == {"status": "ok"}
            assert server.openai.models.retrieve(EMBED).id == EMBED
            assert (
                "No model can chat"
                in server.refusal(
                    "/v1/chat/completions", messages=[{"role": "user", "content": "a"}]
                )["message"]
            )
        with pytest.raises(BlockingIOError):
            hub.accept()


def test_a_key_guards_everything_but_health(tiny):
    with serve(tiny, "--api-key", "sesame") as server:
        assert server.http.get("/health").status_code == 200
        for path in ("/v1/models", "/slots", "/v1/devices", "/openapi.json"):
            for header, status in [("", 401), ("Bearer sesam", 401), ("Bearer sesame", 200)]:
                assert (
                    server.http.get(path, headers={"authorization": header}).status_code == status
                )
        assert "sesame" not in server.log


def test_sampling_comes_from_the_request_then_the_config_then_the_file(tmp_path):
    def greedy(writer):
        writer.add_sampling_temp(0.0)
        writer.add_sampling_top_k(100)

    path = write_model(tmp_path, "llama", extend=greedy)
    config = tmp_path / "corral.toml"
    config.write_text('[models.warm]\nsource = "llama.gguf"\ntemperature = 1.0\nctx_size = 64')

    with serve(f"cold={path}", "--config", config, "--parallel", 3) as server:

        def variety(model, **options):
            body = {
                "model": model,
                "prompt": "a",
                "n": 2,
                "ignore_eos": True,
                "return_tokens": True,
            }
            choices = server.post("/v1/completions", **body, **options)["choices"]
            return len({tuple(choice["tokens"]) for choice in choices})

        assert [variety("cold"), variety("warm"), variety("warm", temperature=0)] == [1, 2, 1]
        slots = server.slots("warm")
        assert (slots["n_ctx"], slots["n_parallel"]) == (64, 3)


def test_a_generator_with_pooling_serves_embeddings(tmp_path):
    path = write_model(
        tmp_path, "llama", extend=lambda w: w.add_pooling_type(gguf.PoolingType.LAST)
    )
    with serve(path) as server:
        texts = ["one", "two" * 300, "three", "one"]
        first, *_, last = server.post("/v1/embeddings", input=texts)["data"]
        assert first["embedding"] == pytest.approx(last["embedding"], abs=1e-3)


def test_a_dead_worker_fails_its_requests_and_is_replaced(tiny):
    with (
        serve(tiny) as server,
        server.http.stream("POST", "/v1/completions", json=ENDLESS) as stream,
    ):
        lines = stream.iter_lines()
        next(lines)
        server.workers[0].kill()
        assert "worker_stopped" in [line for line in lines if line][-1]
        assert server.post("/v1/completions", prompt="a", max_tokens=1)["choices"]


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_the_front(tiny, ending):
    with serve(tiny) as server:
        (worker,) = server.workers
        os.kill(server.process.pid, ending)
        assert server.process.wait() == (-ending if ending == signal.SIGKILL else 0)
        wait_for(lambda: gone(worker))


def test_the_front_never_loads_native_model_code(starters):
    libraries = [mapped.path for mapped in psutil.Process(starters.process.pid).memory_maps()]
    assert not [path for path in libraries if "libllama" in path or "numpy" in path]


def test_an_address_beyond_loopback_is_not_opened_without_a_key(tiny):
    assert "--allow-keyless" in failure(tiny, "--host", "0.0.0.0")


def test_a_port_in_use_is_one_clear_line(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use" in failure(tiny, "--port", taken.getsockname()[1])


def test_a_file_that_cannot_be_served_is_one_clear_line(tiny, tmp_path):
    assert "does not exist" in failure(tmp_path / "absent.gguf")
    tiny.write_bytes(tiny.read_bytes()[:-5000])
    assert "is truncated or damaged" in failure(tiny)


def test_a_reranker_that_lost_its_pooler_is_refused(tmp_path):
    assert "Serve the original safetensors" in failure(write_model(tmp_path, "bert"))


def test_a_listed_origin_may_use_the_server(tiny):
    with serve(tiny, "--cors-origin", "app://notes", "--api-key", "k") as server:
        asking = {"origin": "app://notes", "access-control-request-method": "POST"}
        assert server.http.options("/v1/completions", headers=asking).status_code == 200
        for origin, status in (("app://notes", 200), ("app://other", 403)):
            headers = {"origin": origin, "authorization": "Bearer k"}
            assert server.http.get("/v1/models", headers=headers).status_code == status
