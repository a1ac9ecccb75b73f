"""Requests whose right answers are known, though the models' weights are random.

A schema makes a reply spell a word that only its own request holds. Scores and vectors are compared
with those of an idle server, which shows whether another sequence's memory leaked in.
"""

import asyncio
import json

import pytest

ROUNDING = 0.02
TEXTS = [f"{'the same start ' * (number % 3)}text number {number}" for number in range(12)]


class ClearError(Exception):
    """The server said that it failed, and that trying again may help."""


def _format(schema):
    return {"type": "json_schema", "name": "word", "schema": schema}


DIALECTS = {
    # The request's own fields, the text that a reply or an event holds, and what marks the end.
    "/v1/chat/completions": (
        lambda said, schema: {"messages": said, "json_schema": schema},
        lambda e: [(c.get("delta") or c.get("message", {})).get("content") for c in e["choices"]],
        "data: [DONE]",
    ),
    "/v1/completions": (
        lambda said, schema: {"prompt": str(said), "json_schema": schema, "max_tokens": 99},
        lambda e: [choice["text"] for choice in e["choices"]],
        "data: [DONE]",
    ),
    "/v1/responses": (
        lambda said, schema: {"input": said, "text": {"format": _format(schema)}},
        lambda e: [e.get("delta"), *(p["text"] for i in e.get("output", ()) for p in i["content"])],
        "event: response.completed",
    ),
    "/v1/messages": (
        lambda said, schema: {
            "messages": said,
            "max_tokens": 99,
            "output_config": {"format": {"type": "json_schema", "schema": schema}},
        },
        lambda e: [each.get("text") for each in (e.get("delta", {}), *e.get("content", ()))],
        "event: message_stop",
    ),
    "/api/chat": (
        lambda said, schema: {"messages": said, "format": schema},
        lambda e: [e["message"]["content"]],
        '"done":true',
    ),
    "/completion": (
        lambda said, schema: {"prompt": str(said), "json_schema": schema},
        lambda e: [e["content"]],
        '"stop":true',
    ),
}


async def _events(client, path, body):
    response = await client.post(path, json=body)
    assert response.status_code in (200, 429, 503), response.text
    lines = [line.removeprefix("data: ").strip() for line in response.text.split("\n")]
    events = [json.loads(line) for line in lines if line.startswith("{")]
    if errors := [event["error"] for event in events if event.get("error")]:
        raise ClearError(errors[0])
    assert response.status_code == 200, response.text
    return events, response.text


async def _scores(client, text):
    body = {"model": "chat", "prompt": text, "max_tokens": 1, "logprobs": 3, "temperature": 0}
    (reply,), _ = await _events(client, "/v1/completions", body)
    (top,) = reply["choices"][0]["logprobs"]["top_logprobs"] or [{}]
    return sorted(top.values())[-3:]


async def _vector(client, text):
    (reply,), _ = await _events(client, "/v1/embeddings", {"model": "embed", "input": [text, "b"]})
    return reply["data"][0]["embedding"]


async def _relevance(client, text):
    body = {"model": "rerank", "query": "which?", "documents": [text], "raw_scores": True}
    (reply,), _ = await _events(client, "/v1/rerank", body)
    return reply["results"][0]["relevance_score"]


class Traffic:
    def __init__(self, random):
        self._random = random
        self._known = {}

    async def learn(self, client):
        """Also waits until every model answers again."""
        for measure in (_scores, _vector, _relevance):
            for text in TEXTS:
                self._known.setdefault((measure, text), await _patiently(measure, client, text))

    async def ask(self, client):
        kinds = (self._spell, self._measure, self._ramble, self._blunder)
        await self._random.choices(kinds, (10, 6, 1, 1))[0](client)

    async def _spell(self, client):
        random = self._random
        path, word = random.choice(list(DIALECTS)), f"{random.getrandbits(48):x}"
        fields, texts, ending = DIALECTS[path]
        said = [{"role": "user", "content": random.choice(TEXTS) + word}]
        body = fields(said, {"const": word}) | {"model": "chat", "stream": random.random() < 0.6}
        events, whole = await _events(client, path, body)
        text = "".join(filter(None, (part for event in events for part in texts(event))))
        assert text.strip() == f'"{word}"', whole
        assert ending in whole or not body["stream"], whole

    async def _measure(self, client):
        (measure, text), known = self._random.choice(list(self._known.items()))
        assert await measure(client, text) == pytest.approx(known, abs=ROUNDING), text

    async def _ramble(self, client):
        """Long enough to fill the KV memory, and so to preempt."""
        n, length = self._random.randint(1, 4), self._random.randint(1, 300)
        body = {"model": "chat", "prompt": "a", "n": n, "max_tokens": length, "ignore_eos": True}
        (reply,), _ = await _events(client, "/v1/completions", body)
        assert reply["usage"]["completion_tokens"] == n * length

    async def _blunder(self, client):
        response = await client.post(self._random.choice(list(DIALECTS)), content=b'{"cut": ')
        assert (response.status_code, "error" in response.json()) == (400, True)


async def _patiently(measure, client, text):
    async with asyncio.timeout(120):
        while True:
            try:
                return await measure(client, text)
            except ClearError:
                await asyncio.sleep(0.1)
