import asyncio
import gc
import weakref
from types import SimpleNamespace

from corral.config.access import AccessSettings
from corral.pool.replies import Replies
from corral.protocol import Accepted, Delta, Finish, Generate, Sampling
from corral.service import Generation, RequestContext
from corral.service.dispatch import Dispatcher


class InstantModel:
    """It stands for its own instance too."""

    def __init__(self):
        self.name, self.instance, self.workers = "instant", self, []
        self.facts = SimpleNamespace(parallel=1)

    async def submit(self, job):
        figures = dict.fromkeys(Finish.__struct_fields__, 0)
        finish = Finish(**(figures | {"reason": "eos", "word": None}))
        replies = Replies(job)
        for event in Accepted(job.id, 1), Delta(job.id, 0, "Hi", finish=finish):
            asyncio.get_running_loop().call_soon(replies.put, event)
        return replies


def test_a_request_that_goes_on_lets_go_of_a_job_whose_reply_it_has_read():
    context, model = RequestContext("long"), InstantModel()
    dispatcher = Dispatcher(AccessSettings(), SimpleNamespace(add=lambda *_: None))

    async def read_a_reply():
        job = Generate(["Hello"], Sampling())
        replies, meter = await dispatcher.submit(context, model, job)
        generation = Generation(context, model.name, job, replies, meter, None, False)
        (update,) = await generation.fold()
        assert update.content == "Hi"
        return weakref.ref(replies)

    replies = asyncio.run(read_a_reply())
    gc.collect()
    assert replies() is None
