"""`/metrics`: what has been counted, and what the workers say of this moment."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry, Counter, Gauge, Metric, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import Collector

from corral.api.core import Access, TheService
from corral.errors import CorralError
from corral.protocol.reports import Facts, Status
from corral.service import ModelDescription, Service
from corral.service.metrics import REGISTRY
from corral.service.usage import Counts

_REPORT_TIMEOUT_SECONDS = 2
"""A worker that takes longer to report is left out, so that the others are still shown."""

router = APIRouter(tags=["Inspect"])


def _queued(status: Status) -> int:
    return sum(activity.state == "queued" for activity in status.activities)


_GAUGES: dict[str, tuple[str, Callable[[Status, Facts], int]]] = {
    "running_sequences": ("Choices and jobs at work.", lambda s, _: len(s.activities) - _queued(s)),
    "queued_sequences": ("Choices and jobs that wait.", lambda s, _: _queued(s)),
    "kv_size_tokens": ("The size of the KV memory.", lambda _, facts: facts.kv_size),
    "kv_live_tokens": ("KV memory that running sequences hold.", lambda s, _: s.live_cells),
    "kv_cached_tokens": ("KV memory that only the cache holds.", lambda s, _: s.cached_cells),
}


@router.get("/metrics", response_class=PlainTextResponse)
@Access.KEY
async def metrics(service: TheService) -> Response:
    """Counts, times and each loaded model's load, in Prometheus's text format."""
    now, labels = CollectorRegistry(), ["model"]
    gauges = {
        Gauge(f"corral_{name}", meaning, labels, registry=now): read
        for name, (meaning, read) in _GAUGES.items()
    }
    preemptions = Counter(
        "corral_preemptions", "Sequences sent back to wait.", labels, registry=now
    )

    async def report(model: ModelDescription) -> None:
        with suppress(TimeoutError, CorralError):
            async with asyncio.timeout(_REPORT_TIMEOUT_SECONDS):
                status = await service.models.status(model)
            for gauge, read in gauges.items():
                gauge.labels(model.name).set(read(status, model.facts))
            preemptions.labels(model.name).inc(status.preemptions)

    await asyncio.gather(*map(report, service.models.loaded(each_worker_once=True)))
    _add_usage(service, now)
    counted: Collector = REGISTRY
    if service.models.is_restricted:
        counted = _OfModels({model.name for model in service.models.listed()})
    text = generate_latest(counted) + generate_latest(now)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _OfModels(Collector):
    """What the server has counted, less the series of all other models."""

    def __init__(self, names: set[str]) -> None:
        self._names = names | {""}

    def collect(self) -> Iterator[Metric]:
        for metric in REGISTRY.collect():
            metric.samples = [s for s in metric.samples if s.labels.get("model", "") in self._names]
            yield metric


def _add_usage(service: Service, registry: CollectorRegistry) -> None:
    """Only the admin is shown what other keys have used."""
    context = service.context
    counters = [
        Counter(f"corral_key_{name}", "Usage by API key.", ["key", "model"], registry=registry)
        for name in Counts._fields
    ]
    for (caller, key, model), counts in service.usage.since_start.items():
        if context.admin or caller == context.caller:
            for counter, count in zip(counters, counts, strict=True):
                counter.labels(key, model).inc(count)
