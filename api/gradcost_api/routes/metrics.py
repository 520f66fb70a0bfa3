"""Prometheus metrics. Those of jobs and workers are read from the database at each scrape."""

import time
from collections import Counter as Tally
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.exposition import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gradcost.errors import StoreError
from gradcost.service.store import listing, workers
from gradcost_api.context import Context

router = APIRouter(tags=["service"])

_METHODS = ("GET", "POST", "PUT", "DELETE")


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(request: Request) -> Response:
    """For Prometheus."""
    return Response(generate_latest(request.app.state.registry), media_type=CONTENT_TYPE_LATEST)


def make_registry(context: Context) -> CollectorRegistry:
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_Gauges(context))
    return registry


class Timing:
    """Counts requests by their route's pattern, so that no client can make up a label."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        labels = ["method", "route"]
        self._count = Counter(
            "gradcost_http_requests", "Requests answered.", [*labels, "status"], registry=registry
        )
        self._seconds = Histogram(
            "gradcost_http_request_seconds", "Time to answer.", labels, registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), 500

        async def noting(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noting)
        finally:
            if scope["type"] == "http":
                method = scope["method"] if scope["method"] in _METHODS else "other"
                route = getattr(scope.get("route"), "path", "none")
                self._count.labels(method, route, status).inc()
                self._seconds.labels(method, route).observe(time.perf_counter() - start)


class _Gauges(Collector):
    def __init__(self, context: Context) -> None:
        self._context = context

    def collect(self) -> Iterator[Gauge]:
        try:
            gauges = list(self._from_database())
        except StoreError:
            gauges = []
        yield from gauges
        yield Gauge("gradcost_database_up", "Whether the database answers.", bool(gauges))
        yield Gauge(
            "gradcost_broker_up", "Whether the broker answers.", self._context.broker.ping()
        )

    def _from_database(self) -> Iterator[Gauge]:
        database = self._context.database
        alive, now = workers.states(database), datetime.now(UTC)
        waited = (now - (listing.oldest_queued(database) or now)).total_seconds()
        owned = Tally(device.partition(":")[0] for worker in alive for device in worker.devices)
        busy = Tally(dict.fromkeys(owned, 0))
        busy.update(d.partition(":")[0] for w in alive for j in w.jobs for d in j.devices or ())
        yield _by("status", "jobs", "Jobs that are stored.", listing.count_by_status(database))
        yield _by(
            "kind", "failed_jobs", "Stored jobs that failed.", listing.count_by_error_kind(database)
        )
        yield Gauge("gradcost_oldest_queued_seconds", "Age of the oldest queued job.", waited)
        yield Gauge("gradcost_workers", "Workers that are alive.", len(alive))
        yield _by("kind", "devices", "Devices of the live workers.", owned)
        yield _by("kind", "busy_devices", "Devices that are running a job.", busy)


def _by(label: str, name: str, text: str, counts: Mapping[Any, int]) -> Gauge:
    gauge = Gauge(f"gradcost_{name}", text, labels=[label])
    for value, count in counts.items():
        gauge.add_metric([value], count)
    return gauge
