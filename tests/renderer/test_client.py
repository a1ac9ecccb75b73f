"""What travels between the front and a renderer."""

import asyncio

from corral.chat.conversation import Conversation, Message
from corral.protocol import Media
from corral.renderer.client import Renderers, Requester, Template
from corral.renderer.messages import RenderChat, TemplateSource, frame
from corral.text.markers import media_place
from tests.chat.templates import PLAIN

PICTURE, SOUND = Media("image", b"picture bytes", "a"), Media("audio", b"sound bytes", "b")
CONVERSATION = Conversation(
    [
        Message.of("user", ["See", PICTURE]),
        Message("assistant", "Yes"),
        Message.of("user", [SOUND, "and hear"]),
    ]
)


def test_the_data_of_media_is_not_sent_to_a_renderer():
    sent = frame(RenderChat(CONVERSATION, None))
    assert b"and hear" in sent
    assert PICTURE.data not in sent
    assert SOUND.data not in sent


def test_a_prompt_gets_its_media_back_in_the_order_of_their_places():
    async def render():
        renderers = Renderers()
        try:
            template = Template(renderers, TemplateSource(PLAIN))
            return await template.render(CONVERSATION, None, Requester())
        finally:
            await renderers.stop()

    rendered = asyncio.run(render()).rendered
    assert rendered.media == [PICTURE, SOUND]
    assert f"See{media_place(0)}" in rendered.text
    assert f"{media_place(1)}and hear" in rendered.text
