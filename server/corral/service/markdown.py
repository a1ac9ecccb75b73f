"""Formatting a reply for the console."""

from corral.errors import InvalidRequest
from corral.renderer.messages import MOST_SECONDS, ParseMarkdown
from corral.service.context import RequestContext
from corral.service.rendering import requester
from corral.service.runtime import Runtime


async def markdown_tree(runtime: Runtime, context: RequestContext, text: str) -> bytes:
    """A renderer does the work, since a lexer's slow regular expression would stall any thread."""
    try:
        tree = await runtime.renderers.ask(ParseMarkdown(text), requester(context))
    except InvalidRequest as error:
        if error.code != "too_costly":
            raise
        message = f"Formatting the text took over {MOST_SECONDS} seconds."
        raise InvalidRequest(message, param="text", code=error.code) from None
    await context.memory.reserve("markdown", len(tree))
    return tree
