"""The requests that both servers get, and what is noted about them."""

import json
import time
from dataclasses import dataclass, field


@dataclass
class Measurement:
    units: int = 0
    """Tokens generated, or texts encoded."""
    seconds: float = 0.0
    waits: list[float] = field(default_factory=list)
    """From a request to its first token or, for an encoder, its reply."""
    gaps: list[float] = field(default_factory=list)
    """Between the tokens of a stream."""

    @property
    def rate(self):
        return self.units / self.seconds


class Client:
    def __init__(self, session):
        self.session = session
        self.measurement = Measurement()

    async def chat(self, messages, tokens, **options):
        """Unless the options let it end, the reply has exactly `tokens`, for equal work."""
        body = {
            "messages": messages,
            "max_tokens": tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **options,
        }
        last, parts, generated = time.perf_counter(), [], None
        async with self.session.post("/v1/chat/completions", json=body) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line.removeprefix(b"data: "))
                    if chunk.get("usage"):
                        generated = chunk["usage"]["completion_tokens"]
                    delta = chunk["choices"][0]["delta"] if chunk["choices"] else {}
                    if delta.get("content") or delta.get("reasoning_content"):
                        before, last = last, time.perf_counter()
                        noted = self.measurement.gaps if parts else self.measurement.waits
                        noted.append(last - before)
                        parts.append(delta.get("content") or "")
        if not generated or (body["ignore_eos"] and generated != tokens):
            raise RuntimeError(f"{tokens} tokens were asked for, and {generated} came")
        self.measurement.units += generated
        return {"role": "assistant", "content": "".join(parts)}

    async def embed(self, texts):
        body = {"input": texts, "encoding_format": "base64"}
        await self._encode("/v1/embeddings", body, "data", len(texts))

    async def rerank(self, query, documents):
        body = {"query": query, "documents": documents}
        await self._encode("/v1/rerank", body, "results", len(documents))

    async def _encode(self, path, body, key, count):
        start = time.perf_counter()
        async with self.session.post(path, json=body) as response:
            results = (await response.json())[key]
        if len(results) != count:
            raise RuntimeError(f"{count} results were asked for, and {len(results)} came")
        self.measurement.units += count
        self.measurement.waits.append(time.perf_counter() - start)
