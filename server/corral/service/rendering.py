"""From a conversation to its prompt, within its key's memory."""

import sys

from corral.chat.conversation import Conversation, OutputFormat
from corral.chat.template.chat_template import RenderedChat
from corral.renderer.client import Requester, Template
from corral.service.context import RequestContext
from corral.service.memory import FREE_BYTES
from corral.text.limits import check_text


def requester(context: RequestContext, cache_scope: str | None = "") -> Requester:
    return Requester(context.scheduled_as, cache_scope, context.is_large, context.run_in_thread)


async def render(
    context: RequestContext,
    template: Template,
    conversation: Conversation,
    output: OutputFormat | None = None,
    n: int = 1,
    cache_scope: str | None = "",
) -> RenderedChat:
    """A prompt can be much longer than its request, and only rendering tells by how much."""
    # The check needs only the length of the texts, and joining them would copy them.
    check_text(range(sum([len(each.content) for each in conversation.messages])), "messages")
    chat = await template.render(conversation, output, requester(context, cache_scope))
    for warning in chat.warnings:
        context.warn(warning)
    memory, size = context.memory, _size_of(chat, n)
    if size <= max(memory.size // 2, FREE_BYTES // 2) or memory.try_reserve("prompt", size):
        return chat
    del chat  # A request that waits for memory must not be holding it.
    await memory.reserve("prompt", size)
    return await template.render(conversation, output, requester(context, cache_scope))


def _size_of(chat: RenderedChat, n: int) -> int:
    texts = [chat.prompt]
    if chat.grammar:
        texts += [chat.grammar.lark, *(part.text for part in chat.grammar.parts)]
    # Each choice has a parser, which keeps a copy of the message that is being continued.
    return sum(map(sys.getsizeof, texts)) + (n * sys.getsizeof(chat.opening) if chat.opening else 0)
