"""A first request, for the operator to paste."""

import json
import shlex
from contextlib import suppress

from corral.errors import CorralError
from corral.protocol.values import Ability
from corral.service import RequestContext, Runtime
from corral.service.models import Models

_REQUESTS: dict[Ability, tuple[str, dict[str, object]]] = {
    "chat": ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}),
    "complete": ("completions", {"prompt": "Once upon a time"}),
    "embed": ("embeddings", {"input": "Hello!"}),
    "rerank": ("rerank", {"query": "tea", "documents": ["coffee", "green tea"]}),
}


async def curl_example(runtime: Runtime, url: str) -> str:
    """A command for the first model. It goes to the log, so it never holds the API key."""
    model = Models(runtime, RequestContext("example")).named(None)
    key = ' -H "Authorization: Bearer $KEY"' if runtime.settings.has_keys else ""
    with suppress(CorralError):  # A file that is not loaded at the start may be damaged.
        if (abilities := await model.abilities()) == ["transcribe"]:
            return f"curl {shlex.quote(f'{url}/v1/audio/transcriptions')}{key} -F file=@speech.mp3"
        for ability in filter(_REQUESTS.__contains__, abilities):
            path, fields = _REQUESTS[ability]
            body = shlex.quote(json.dumps({"model": model.name, **fields}))
            return f"curl {shlex.quote(f'{url}/v1/{path}')}{key} -d {body}"
    return f"curl {shlex.quote(f'{url}/v1/models')}{key}"
