"""What the server counts as it works."""

from functools import cache
from weakref import WeakKeyDictionary

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from corral.pool.worker import WorkerProcess
from corral.protocol import Finish, Totals

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]

REGISTRY = CollectorRegistry()
ProcessCollector(namespace="corral", registry=REGISTRY)

_WAITS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_GAPS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.2, 0.5, 1, 2.5)


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"corral_{name}", meaning, ("model", *labels), registry=REGISTRY)


def _histogram(name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
    labels = ("model", *labels)
    return Histogram(f"corral_{name}_seconds", meaning, labels, registry=REGISTRY, buckets=buckets)


_REQUESTS = _counter("requests", "Requests that have ended.", "route", "status")
_DURATION = _histogram("request_duration", "From a request's arrival to its end.", _WAITS, "route")
_FIRST_TOKEN = _histogram("time_to_first_token", "From arrival to the first token.", _WAITS)
_INTER_TOKEN = _histogram("inter_token", "The mean gap between a choice's tokens.", _GAPS)
_QUEUE = _histogram("queue", "From arrival until the model began on a choice.", _WAITS)
_PROMPT = _counter("prompt_tokens", "Tokens of prompts and of encoders' inputs.")
_CACHED = _counter("cached_tokens", "Tokens of prompts that the cache held.")
_GENERATED = _counter("generated_tokens", "Tokens generated.")
_DRAFTED = _counter("drafted_tokens", "Tokens guessed ahead.")
_ACCEPTED = _counter("accepted_tokens", "Guessed tokens that were right.")


class ModelMetrics:
    """One model's series, looked up once."""

    def __init__(self, model: str) -> None:
        self.first_token = _FIRST_TOKEN.labels(model)
        self.prompt_tokens = _PROMPT.labels(model)
        self.cached_tokens = _CACHED.labels(model)
        self.generated_tokens = _GENERATED.labels(model)
        self._inter_token = _INTER_TOKEN.labels(model)
        self._queue = _QUEUE.labels(model)
        self._drafted = _DRAFTED.labels(model)
        self._accepted = _ACCEPTED.labels(model)

    def choice_finished(self, finish: Finish, seconds_since_arrival: float) -> None:
        self._queue.observe(seconds_since_arrival - (finish.prompt_ms + finish.generation_ms) / 1e3)
        if finish.completion_tokens > 1:
            self._inter_token.observe(finish.generation_ms / 1e3 / (finish.completion_tokens - 1))
        if finish.drafted_tokens:
            self._drafted.inc(finish.drafted_tokens)
            self._accepted.inc(finish.accepted_tokens)


metrics_of = cache(ModelMetrics)

_totals: WeakKeyDictionary[WorkerProcess, Totals] = WeakKeyDictionary()


def totals_of(worker: WorkerProcess) -> Totals:
    """The part of a worker's totals that only the front can count."""
    return _totals.setdefault(worker, Totals())


def request_ended(model: str, route: str, status: int, seconds: float) -> None:
    requests, duration = _request_series(model, route, status)
    requests.inc()
    duration.observe(seconds)


@cache
def _request_series(model: str, route: str, status: int) -> tuple[Counter, Histogram]:
    return _REQUESTS.labels(model, route, status), _DURATION.labels(model, route)
