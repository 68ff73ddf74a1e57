"""This module defines the service's routes. Their docstrings are the text of its OpenAPI page.

The routes run on the event loop, and hand the model's work to threads. Each kind of work has its
own threads, so a slow recommendation or a write to the disk never holds up a ranking.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any

import pyarrow as pa
from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.responses import PlainTextResponse

from bst_jax.core.threads import THREADS
from bst_jax.service.bodies import (
    Body,
    ForgetBody,
    Items,
    ObserveBody,
    Observed,
    RankBody,
    RecommendBody,
)
from bst_jax.service.guards import OPEN_PATH, lacks_token
from bst_jax.service.live import LiveModel
from bst_jax.service.metrics import Metrics
from bst_jax.service.quality import ServedQuality
from bst_jax.serving.saved import only_usable_advice


class Routes:
    """`Routes` answers the calls of one service."""

    def __init__(self, live: LiveModel, metrics: Metrics, quality: ServedQuality) -> None:
        self._live = live
        self._metrics = metrics
        self._quality = quality
        self._ranking = ThreadPoolExecutor(THREADS, "rank")
        self._recommending = ThreadPoolExecutor(2, "recommend")
        self._observing = ThreadPoolExecutor(1, "observe")  # The state takes one call at a time.
        self._maintaining = ThreadPoolExecutor(1, "maintain")

    def add_to(self, router: APIRouter) -> None:
        """Gives each route its method and its path."""
        router.post("/rank", response_model=Items)(self.rank)
        router.post("/recommend", response_model=Items)(self.recommend)
        router.post("/observe", response_model=Observed)(self.observe)
        router.post("/forget")(self.forget)
        router.post("/reload")(self.reload)
        router.get(OPEN_PATH)(self.health)
        router.get("/metrics", response_class=PlainTextResponse)(self.metrics)

    async def rank(self, body: RankBody) -> Response:
        """Orders some candidate items for one user."""
        model = self._live.model
        table = await _run_in(self._ranking, partial(model.rank, **body.arguments()))
        self._quality.record(model, body.user, body.time, table)
        return _items_response(table)

    async def recommend(self, body: RecommendBody) -> Response:
        """Finds each user's best items in the whole catalogue."""
        model = self._live.model
        table = await _run_in(self._recommending, partial(model.recommend, **body.arguments()))
        self._quality.record_each_user(model, body.time, table)
        return _items_response(table)

    async def observe(self, body: ObserveBody) -> Response:
        """Adds events. Once the call is answered, they are on disk and every ranking sees them."""
        await _run_in(self._observing, partial(self._live.observe, body.events, body.clicks))
        counts = {"events": len(body.events), "clicks": len(body.clicks)}
        self._metrics.observed(**counts)
        return _json_response(counts)

    async def forget(self, body: ForgetBody) -> dict[str, Any]:
        """Removes a user's events from the model and from the state's files."""
        try:
            await _run_in(self._maintaining, partial(self._live.forget, body.user))
        finally:  # A failure may come after the user has left the model.
            self._quality.forget(body.user)
        return self._status()

    async def reload(self, body: Body | None = None) -> dict[str, Any]:
        """Opens `--workdir` anew, and serves that run once it has caught up with the events."""
        await _run_in(self._maintaining, self._live.reload)
        return self._status()

    async def health(self, request: Request) -> dict[str, Any]:
        """Describes the model that is served. Without a needed token, it gives only `status`."""
        return {"status": "ok"} if lacks_token(request.scope) else self._status()

    async def metrics(self) -> Response:
        """Gives the metrics in Prometheus' format."""
        text = self._metrics.render(self._live.status(), self._quality.figures())
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    def _status(self) -> dict[str, Any]:
        return {"status": "ok"} | asdict(self._live.status())


async def _run_in(threads: ThreadPoolExecutor, work: Callable[[], Any]) -> Any:
    with only_usable_advice():
        return await asyncio.get_running_loop().run_in_executor(threads, work)


def _items_response(table: pa.Table) -> Response:
    return _json_response({"items": table.to_pylist()})


def _json_response(content: dict[str, Any]) -> Response:
    """Encodes an answer. FastAPI would first validate it, which takes as long as a ranking."""
    return Response(to_json(content, inf_nan_mode="null"), media_type="application/json")
