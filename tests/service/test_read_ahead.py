"""A chat's next turn finds the last answer in the cache, although the template has moved it."""

import asyncio
import json
import string
import time
from types import SimpleNamespace

import anthropic
import ollama
import pytest

from corral.chat.conversation import Conversation, Message
from corral.chat.parser.reply import ContentText, ReasoningText
from corral.pool.leases import Leases, Notifier
from corral.pool.replies import Replies
from corral.protocol import Delta, Generate, Rendered, Sampling
from corral.service import read_ahead
from corral.service.context import RequestContext
from corral.service.generation import Update
from tests.chat import templates
from tests.scripted import FIRST_REPLY, Stage, write_scripted
from tests.support import serve_config, wait_for
from tests.tiny_models import write_model

CHAT = "/v1/chat/completions"
IM, TAGS = ["<|im_start|>", "<|im_end|>"], ["<think>", "</think>", "<tool_call>", "</tool_call>"]
ANSWER = "The tide comes in twice a day. " * 8 + "That is all."
THOUGHT = "<think>\nHm.\n</think>\n\n"
CALL = '\n<tool_call>\n{"name": "tides", "arguments": {}}\n</tool_call>'
TOOLS = [{"type": "function", "function": {"name": "tides"}}]
LONG, SHORT, CALLING = THOUGHT + ANSWER, THOUGHT + "Twice.", THOUGHT + ANSWER + CALL
POSITIONS = {reply: FIRST_REPLY + 400 * at for at, reply in enumerate([LONG, SHORT, CALLING])}
FORGETFUL = ["gemma3", "lfm2"]
"""Models that cannot rewind. Their weights are random, so a grammar dictates their answer."""
NEXT = {"role": "user", "content": "Why?"}
NEW_TOKENS = len("Why?") + 2 + len("\nassistant\n") + 4
"""The next turn's words and the opening of its reply, with a few tokens to spare."""
LETTERS = iter(string.ascii_letters)


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    folder, replies = tmp_path_factory.mktemp("turns"), {at: r for r, at in POSITIONS.items()}
    # This template shows reasoning only if the client sends it back.
    paths = {"said": write_scripted(folder / "s.gguf", templates.JSON_CALLS, replies, IM, TAGS)}
    for name in FORGETFUL:
        vocabulary = {"markers": IM, "text_markers": TAGS}
        paths[name] = write_model(folder, name, template=templates.BARE_RESULTS, **vocabulary)
    common = "n_threads = 1\nkeep_alive = 600\nload_on_startup = false\n"
    tables = [f"[models.{n}]\nsource = {json.dumps(str(p))}\n{common}" for n, p in paths.items()]
    tables[0] += "kv_size = 65536\nparallel = 48\n"  # The tests count cells, so none is evicted.
    with serve_config(folder, "".join(tables)) as server:
        yield Stage(server, {"said": POSITIONS})


@pytest.fixture
def server(stage):
    return stage.server


def question(stage, reply=LONG, **fields):
    """A first message that gets the reply, and that no other test has put in the cache."""
    cue = stage.cue("said", reply, **fields)
    return [{"role": "user", "content": cue.replace("x", next(LETTERS))}]


def cells(server, model="said"):
    """The cells of finished sequences, once no sequence is running."""
    return wait_for(lambda: not (kv := server.slots(model)["kv"])["live"] and kv)["cached"]


def wait_for_both_answers(server, before, prompt_tokens=FIRST_REPLY, model="said"):
    wait_for(lambda: cells(server, model) - before > prompt_tokens + 1.5 * len(ANSWER))


def tokens_to_read(server, messages, model="said", **fields):
    messages = [*messages, {"role": "assistant", "content": ANSWER}, NEXT]
    usage = server.post(CHAT, model=model, messages=messages, max_tokens=1, **fields)["usage"]
    return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]


def through_chat(server, messages, **fields):
    return server.post(CHAT, model="said", messages=messages, temperature=0, **fields)


def through_stream(server, messages):
    server.chunks(CHAT, model="said", messages=messages, temperature=0)


def through_responses(server, messages):
    server.openai.responses.create(model="said", input=messages, temperature=0)


def through_anthropic(server, messages):
    with anthropic.Anthropic(base_url=str(server.http.base_url), api_key="none") as client:
        fields = {"max_tokens": 2000, "thinking": {"type": "enabled", "budget_tokens": 1024}}
        client.messages.create(
            model="said", messages=messages, extra_body={"temperature": 0}, **fields
        )


def through_ollama(server, messages):
    with ollama.Client(str(server.http.base_url)) as client:
        client.chat("said", messages, think=True, options={"temperature": 0})


@pytest.mark.parametrize(
    "ask", [through_chat, through_stream, through_responses, through_anthropic, through_ollama]
)
def test_the_next_turn_reads_only_its_own_words(stage, server, ask):
    messages, before = question(stage), cells(server)
    ask(server, messages)
    wait_for_both_answers(server, before)
    assert tokens_to_read(server, messages) <= NEW_TOKENS


@pytest.mark.parametrize("model", FORGETFUL)
def test_a_model_that_cannot_rewind_resumes_after_the_answer(server, model):
    """The template drops the empty reasoning with which it opened the reply."""
    messages = [{"role": "user", "content": "Tell me of tides. " * 3}]
    first = server.post(
        CHAT, model=model, messages=messages, enable_thinking=False, choices=[ANSWER]
    )
    assert first["choices"][0]["message"]["content"] == ANSWER
    wait_for_both_answers(server, 0, first["usage"]["prompt_tokens"], model)
    assert tokens_to_read(server, messages, model) <= NEW_TOKENS


def test_it_reads_in_the_scope_of_the_chat_and_counts_nowhere(stage, server):
    def counts():
        usage = server.http.get("/usage", params={"by": "model", "model": "said"}).json()["data"]
        return [sum(row["prompt_tokens"] for row in usage), server.slots("said")["totals"]]

    def expiry():
        running = server.http.get("/api/ps").json()["models"]
        return next(each["expires_at"] for each in running if each["name"].startswith("said"))

    messages, before, (used, totals) = question(stage), cells(server), counts()
    through_chat(server, messages, cache_salt="mine")
    expires_at = expiry()
    wait_for_both_answers(server, before)
    assert expiry() == expires_at
    assert counts()[0] - used == FIRST_REPLY
    assert counts()[1]["prompt_tokens"] - totals["prompt_tokens"] == FIRST_REPLY
    assert tokens_to_read(server, messages) > FIRST_REPLY
    assert tokens_to_read(server, messages, cache_salt="mine") <= NEW_TOKENS


@pytest.mark.parametrize(
    ("reply", "tools", "fields"),
    [
        (SHORT, None, {}),
        (CALLING, TOOLS, {}),
        (LONG, None, {"n": 2}),
        (LONG, None, {"max_tokens": len(ANSWER)}),
        (LONG, None, {"stop": "all"}),
        (LONG, None, {"cache_prompt": False}),
    ],
    ids=["short", "call", "choices", "limit", "stop", "no cache"],
)
def test_other_replies_leave_only_their_own_tokens(stage, server, reply, tools, fields):
    messages, before = question(stage, reply, tools=tools), cells(server)
    usage = through_chat(server, messages, tools=tools, **fields)["usage"]
    time.sleep(0.4)
    assert cells(server) - before <= usage["total_tokens"]


def test_erasing_the_slot_erases_what_was_read_ahead(server):
    """The prompt ends in tokens that the next one lacks, so neither begins with the other."""
    messages, chat = [{"role": "user", "content": "And of waves? " * 4}], {"model": "lfm2"}
    server.post("/models/unload", **chat)
    first = server.post(CHAT, messages=messages, enable_thinking=False, choices=[ANSWER], **chat)
    wait_for_both_answers(server, 0, first["usage"]["prompt_tokens"], **chat)
    server.post("/slots/0?action=erase&model=lfm2", **chat)
    assert cells(server, **chat) == 0


class Bench:
    """Two idle models, and a worker of the first that never answers."""

    def __init__(self):
        self.submitted, self.rendered, notifier = [], [], Notifier()
        self.instances = [
            SimpleNamespace(
                workers=[self],
                context=SimpleNamespace(notifier=notifier),
                leases=Leases(60, lambda: None, notifier, pinned=False),
            )
            for _ in range(2)
        ]
        self.reader = read_ahead.ReadAhead(self)

    def submit(self, job):
        self.submitted.append(replies := Replies(job))
        return replies

    async def render(self, conversation):
        self.rendered.append(conversation)
        text = "".join(each.reasoning + each.content for each in conversation.messages)
        return SimpleNamespace(prompt=text, rendered=Rendered(text))

    async def reply(self, *, earlier="", reasons=True, background=False):
        """`earlier` is the reasoning that the client has sent back."""
        messages = [Message("assistant", "Hi.", reasoning=earlier), Message("user", "Tides?")]
        job = Generate([Rendered(f"{earlier}Hi.Tides?")], Sampling(), reasoning=reasons or None)
        context = RequestContext("", is_background=background)
        generation = SimpleNamespace(replies=Replies(job), context=context, when_read=None)
        self.reader.follow(generation, self.instances[0], Conversation(messages), self.render)
        if generation.when_read:
            parts = [ReasoningText("Hm."), ContentText(ANSWER)]
            generation.when_read(Delta(0, 0, f"Hm.{ANSWER}"), Update(0, parts, [], [], "eos", None))

    async def settle(self):
        for _ in range(20):
            await asyncio.sleep(0)


@pytest.fixture
def on_bench(monkeypatch):
    monkeypatch.setattr(read_ahead, "_DELAY_SECONDS", 0)
    return lambda scenario: asyncio.run(scenario(Bench()))


@pytest.mark.parametrize("model", [0, 1])
def test_a_request_for_any_model_ends_the_job(on_bench, model):
    async def scenario(bench):
        await bench.reply()
        await bench.settle()
        (replies,) = bench.submitted
        assert not replies.over
        assert not replies.claim_retry()
        assert not bench.instances[0].leases.busy
        bench.instances[model].leases.acquire("request", "")
        await bench.settle()
        assert replies.abandoned

    on_bench(scenario)


def test_a_model_that_has_been_unloaded_gets_no_job(on_bench):
    async def scenario(bench):
        await bench.reply()
        bench.instances[0].workers = []
        await bench.settle()
        assert not bench.submitted

    on_bench(scenario)


def test_reasoning_that_is_sent_back_and_kept_needs_no_job(on_bench):
    async def scenario(bench):
        await bench.reply(earlier="Greet.")
        await bench.settle()
        assert (len(bench.rendered), bench.submitted) == (1, [])

    on_bench(scenario)


@pytest.mark.parametrize("case", ["plain template", "batch", "busy"])
def test_nothing_is_even_rendered(on_bench, case):
    async def scenario(bench):
        if case == "busy":
            bench.instances[0].leases.acquire("request", "")
        await bench.reply(reasons=case != "plain template", background=case == "batch")
        await bench.settle()
        assert not bench.rendered

    on_bench(scenario)
