"""Requests and templates that cost a lot, while somebody else is being served."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest

from tests.support import wait_for
from tests.tiny_models import TEMPLATE
from tests.tiny_server import serve_tiny

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HI = [{"role": "user", "content": "Hi"}]
ATTACKS = {
    "loop": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "huge": "{{ messages[0].content * 10**11 }}",
    "long": "{{ messages[0].content | center(10**8) }}",
    "escape": "{{ messages.__class__.__mro__[1].__subclasses__() }}",
    "file": "{% include '/etc/hostname' %}",
    "deep": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
}
TEMPLATES = {
    "chat": TEMPLATE,
    "moody": "".join(
        f"{{% if messages[0].content == '{name}' %}}{attack}{{% endif %}}"
        for name, attack in ATTACKS.items()
    )
    + TEMPLATE,
    "hopeless": "{{ 10 ** (10 ** 10) }}",  # Jinja works this out as it compiles.
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {name: {"template": template} for name, template in TEMPLATES.items()}
    with serve_tiny(tmp_path_factory.mktemp("costly"), models=models) as server:
        yield server


@contextmanager
def others_are_served(server, chat_seconds=3):
    """Throughout the block, `/health` answers within a second, and small chats go through."""
    workers, done, served = set(server.workers), threading.Event(), []

    def keep_asking(ask):
        while not done.wait(0.05):
            ask().raise_for_status()

    def chat():
        body = {"model": "chat", "messages": HI, "max_tokens": 4, "regex": "[a-z]+"}
        served.append(response := server.http.post(CHAT, json=body, timeout=chat_seconds))
        return response

    with ThreadPoolExecutor() as threads:
        asks = (chat, lambda: server.http.get("/health", timeout=1))
        watchers = [threads.submit(keep_asking, ask) for ask in asks]
        try:
            yield served
        finally:
            done.set()
    for watcher in watchers:
        watcher.result()
    assert set(server.workers) == workers


def test_a_hostile_template_fails_its_own_request_and_no_other(server):
    def said(model, words):
        body = {"model": model, "messages": [{"role": "user", "content": words}], "max_tokens": 1}
        response = server.http.post(CHAT, json=body)
        return response.status_code, response.json().get("error", {}).get("message")

    # A chat may have to wait for a renderer to start, so the chats are counted instead of timed.
    with others_are_served(server, chat_seconds=60) as served, ThreadPoolExecutor(8) as threads:
        hopeless = threads.submit(said, "hopeless", "Hi")
        answers = dict(zip(ATTACKS, threads.map(said, ["moody"] * 9, ATTACKS), strict=True))
    assert len(served) > len(ATTACKS)
    assert {status for status, _ in answers.values()} == {400}
    causes = {"loop": "5 seconds", "huge": "memory", "long": "too long", "escape": "unsafe"}
    assert all(cause in answers[name][1] for name, cause in causes.items()), answers
    assert "template fails on any message" in hopeless.result()[1]
    assert said("hopeless", "Again") == hopeless.result()
    assert said("moody", "Hi") == (200, None)
    wait_for(lambda: len(server.renderers) <= 2)


def patterned(count):
    """A small schema whose compile time grows steeply with `count`."""
    patterns = {f"^k{number}_[a-z]*{number}$": {"type": "integer"} for number in range(count)}
    return {"type": "object", "patternProperties": patterns, "additionalProperties": False}


def test_a_compile_that_would_never_end_is_refused_at_the_deadline(server):
    error = server.refusal(CHAT, model="chat", messages=HI, json_schema=patterned(2000))
    assert error["code"] == "too_costly"


def test_slow_compiles_hold_up_nobody_and_end_when_their_clients_leave(server):
    with ExitStack() as clients:
        for count in range(2000, 2016):
            slow = {"model": "chat", "messages": HI, "json_schema": patterned(count)}
            clients.enter_context(server.hanging(CHAT, **slow))
        busy = wait_for(lambda: [each for each in server.renderers if each.nice() > 0])
        assert server.post(CHAT, model="chat", messages=HI, max_tokens=1)["choices"]
        assert all(each.is_running() for each in busy)
    wait_for(lambda: not any(each.nice() > 0 for each in server.renderers))
    assert server.post(CHAT, model="chat", messages=HI, max_tokens=1, regex="a")["choices"]


def test_a_grammar_that_is_too_deep_for_the_stack_fails_alone(server):
    rules = "".join(f'r{n}: "a" r{n + 1}\n' for n in range(25_000))
    body = {"model": "chat", "prompt": "a", "max_tokens": 2}
    workers = set(server.workers)
    response = server.http.post(COMPLETE, json=body | {"grammar": f'start: r0\n{rules}r25000: "b"'})
    assert response.status_code in (200, 400)
    assert set(server.workers) == workers


def test_a_renderer_that_was_killed_is_replaced(server):
    for renderer in server.renderers:
        renderer.kill()
        renderer.wait()
    assert server.post(CHAT, messages=HI, max_tokens=1)["choices"]


def call_with(arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def words(count):
    return [f"w{number * 7919:x}" for number in range(count)]


COSTLY = {
    "empty arrays": lambda: (CHAT, {"messages": [[]] * 3_000_000}, 413),
    "a million faults": lambda: (
        CHAT,
        {"messages": [{"role": "user", "content": [1] * 10**6}]},
        400,
    ),
    "many parts": lambda: (
        CHAT,
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}] * 10**5}]},
        400,
    ),
    "JSON in a string": lambda: (
        CHAT,
        {"messages": [*HI, call_with(f'{{"a": [{"[]," * 10**6}1]}}')]},
        400,
    ),
    "markers": lambda: (CHAT, {"messages": [{"role": "user", "content": "</s>" * 500_000}]}, 400),
    "a long text": lambda: ("/tokenize", {"content": "ab " * 500_000}, 200),
    "a wide grammar": lambda: (
        COMPLETE,
        {
            "prompt": "a",
            "grammar": "root ::= x+\nx ::= root '!' | ".replace("'", '"')
            + " | ".join(map(json.dumps, words(5000))),
        },
        200,
    ),
    "a counting pattern": lambda: (
        COMPLETE,
        {"prompt": "a", "regex": "((a{999}){999}){999}(.*a.{999})"},
        400,
    ),
}


@pytest.mark.parametrize("name", COSTLY)
def test_a_costly_request_holds_up_nobody(server, name):
    path, body, status = COSTLY[name]()
    content = json.dumps(body | {"model": "chat", "max_tokens": 4}).encode()
    with others_are_served(server):
        response = server.http.post(path, content=content)
    assert response.status_code == status, response.text[:500]


def test_a_job_that_is_slow_to_prepare_is_overtaken_and_can_be_cancelled(server):
    slow = {"prompt": ["ab " * 70_000] * 250, "ctx_shift": True, "model": "chat"}
    with server.hanging(COMPLETE, **slow), others_are_served(server) as served:
        wait_for(lambda: len(served) >= 10 or time.sleep(0.1))
        assert server.slots("chat")["queued_requests"] < 250, "it is still being tokenized"

    def busy():
        before = sum(worker.cpu_times().user for worker in server.workers)
        time.sleep(0.2)
        return sum(worker.cpu_times().user for worker in server.workers) > before

    wait_for(lambda: not busy(), seconds=3)


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{{ bos_token }}Hello", "does not show the messages"), ("{% if %}", "broken at line 1")],
)
def test_a_template_that_can_give_no_right_prompt_is_refused_at_load(tmp_path, template, cause):
    with (
        pytest.raises(AssertionError, match=f"could not be loaded.*{cause}"),
        serve_tiny(tmp_path, chat_template=template),
    ):
        pass
