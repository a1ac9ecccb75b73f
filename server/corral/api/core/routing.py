"""What a route is given: its body, parsed within its key's memory, and the service."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.datastructures import MutableHeaders
from starlette.types import Scope

from corral.api.core.parsing import Shape, measure, parse
from corral.service import RequestContext, Service

CONTEXT_KEY = "corral.context"


def context_of(scope: Scope) -> RequestContext:
    context: RequestContext = scope[CONTEXT_KEY]
    return context


async def _service(request: Request) -> Service:
    return Service(request.app.state.runtime, context_of(request.scope))


TheService = Annotated[Service, Depends(_service)]


class _ParsedRequest(Request):
    """Gives FastAPI a parsed body, so that the bytes need not be kept."""

    parsed: Any
    has_body = False

    async def body(self) -> bytes:
        return b"{}" if self.has_body else b""

    async def json(self) -> Any:
        return self.parsed


class JsonRoute(APIRoute):
    """Reads the body as JSON whatever its Content-Type, since `curl -d` calls it a form."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_json(given: Request) -> Response:
            del MutableHeaders(scope=given.scope)["content-type"]
            request = _ParsedRequest(given.scope, given.receive)
            if self.body_field:
                await self._read(request)
            return await handle(request)

        return handle_json

    async def _read(self, request: _ParsedRequest) -> None:
        if not (body := (await request.receive())["body"]):  # The guard gives it in one piece.
            return
        context, request.has_body = context_of(request.scope), True
        shape = await context.offload(measure, body)
        await context.memory.reserve("body", shape.memory)
        if context.is_large:
            request.parsed = await context.run_in_thread(self._validated, body, shape)
        else:
            request.parsed = parse(body, shape)

    def _validated(self, body: bytearray, shape: Shape) -> object:
        """Validate a large body here, in a thread. FastAPI passes a finished model on as it is."""
        assert self.body_field
        data = parse(body, shape)
        body.clear()
        model, problems = self.body_field.validate(data, loc=("body",))
        if problems:
            raise RequestValidationError(problems, body=data)
        return model
