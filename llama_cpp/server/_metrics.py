"""What /metrics reports. Every label comes from the routes or the settings, and none from a request."""

from collections.abc import Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from .._core.events import Usage
from .._native.handle import live_handles

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        common: dict[str, Any] = {"namespace": "llama_cpp", "registry": self._registry}

        def seconds(name: str, meaning: str, labels: Sequence[str] = ()) -> Histogram:
            return Histogram(f"{name}_seconds", meaning, labels, buckets=_SECONDS, **common)

        self.requests = Counter("requests", "Requests that have ended.", ["route", "status"], **common)
        self.cancelled = Counter("requests_cancelled", "Requests whose client hung up or stalled.", **common)
        self.running = Gauge("requests_running", "Requests that have their model.", **common)
        self.queued = Gauge("requests_queued", "Requests that wait for it.", **common)
        self.request_seconds = seconds("request", "From a request's arrival to its end.", ["route"])
        self.queue_seconds = seconds("queue", "Time spent waiting for the model.")
        self.first_token_seconds = seconds("first_token", "From joining the queue to a stream's first chunk.")
        self.loads = Counter("model_loads", "Times that a model was loaded.", ["model"], **common)
        self.loaded = Gauge("model_loaded", "1 while a model is in memory.", ["model"], **common)
        self.stored_bytes = Gauge("response_store_bytes", "Memory of the stored responses.", **common)
        self._prompt = Counter("prompt_tokens", "Tokens of prompts and inputs.", ["model"], **common)
        self._cached = Counter("cached_tokens", "Prompt tokens that were found in a cache.", ["model"], **common)
        self._generated = Counter("generated_tokens", "Tokens of answers.", ["model"], **common)
        self._handles = Gauge("live_handles", "Native objects that are alive.", ["kind"], **common)

    def count(self, model: str, usage: Usage) -> None:
        self._prompt.labels(model).inc(usage.prompt_tokens)
        self._cached.labels(model).inc(usage.cached_tokens)
        self._generated.labels(model).inc(usage.completion_tokens)

    def render(self) -> bytes:
        self._handles.clear()  # some kinds are listed only while one is alive
        for kind, count in live_handles().items():
            self._handles.labels(kind).set(count)
        return generate_latest(self._registry)
