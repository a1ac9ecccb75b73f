"""`/metrics`: what has been counted, and what the workers say of this moment."""

import asyncio
from collections.abc import Callable, Iterator

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry, Counter, Gauge, Metric, generate_latest
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from prometheus_client.registry import Collector

from corral.api.core import Access, TheService
from corral.protocol.reports import Facts
from corral.service import ModelDescription, Service
from corral.service.accounts.usage import Counts
from corral.service.status.activity import ModelActivity
from corral.service.status.metrics import REGISTRY

router = APIRouter(tags=["Inspect"])

_GAUGES: dict[str, tuple[str, Callable[[ModelActivity, Facts], int]]] = {
    "running_sequences": ("Choices and jobs at work.", lambda a, _: a.running),
    "queued_sequences": ("Choices and jobs that wait.", lambda a, _: a.waiting),
    "kv_size_tokens": ("The size of the KV memory.", lambda _, facts: facts.kv_size),
    "kv_live_tokens": ("KV memory that running sequences hold.", lambda a, _: a.report.live_cells),
    "kv_cached_tokens": ("KV memory that only the cache has.", lambda a, _: a.report.cached_cells),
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
        activity = await service.models.activity(model)
        if not activity.silent_seconds:
            for gauge, read in gauges.items():
                gauge.labels(model.name).set(read(activity, model.facts))
            preemptions.labels(model.name).inc(activity.report.preemptions)

    await asyncio.gather(*(report(model) for model in service.models.active() if model.loaded))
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
