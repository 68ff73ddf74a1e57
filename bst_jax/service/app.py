"""This module puts the routes, the guards and the metrics together as one ASGI application."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.middleware import Middleware
from starlette.responses import JSONResponse

from bst_jax.core.errors import UserError
from bst_jax.service.bodies import MAX_BODY_BYTES, Refusal, describe_errors
from bst_jax.service.guards import guards
from bst_jax.service.live import LiveModel, StateError
from bst_jax.service.metrics import Metrics
from bst_jax.service.quality import ServedQuality
from bst_jax.service.routes import Routes

logger = logging.getLogger(__name__)

_REFUSALS = {
    400: "The body cannot be read, or the Host header does not name this computer.",
    401: "The service has a token, and the call lacks it.",
    413: f"The body has over {MAX_BODY_BYTES:,} bytes.",
    415: "A POST is not declared as JSON.",
    422: "The input is faulty, or exceeds a limit.",
    503: "A write has failed, as on a full disk. Send the call again later.",
}
_MEASURING_INTERVAL = 1.0  # in seconds
_PAUSE_AFTER_A_LIST = 0.005  # in seconds; it leaves most of the event loop's time to the calls


def create_app(
    live: LiveModel, metrics: Metrics, host: str = "127.0.0.1", token: str | None = None
) -> FastAPI:
    """Returns the application that serves a live model.

    Args:
        live: The model. Its listener should be `metrics`.
        metrics: What /metrics reports.
        host: The address that the service listens on.
        token: What callers must send as their bearer token, if anything.
    """
    quality = ServedQuality()

    @asynccontextmanager
    async def measuring(_app: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(_keep_measuring(live, quality, metrics))
        yield
        task.cancel()

    async def refuse_failed_write(request: Request, error: Exception) -> JSONResponse:
        metrics.failed(request.url.path.removeprefix("/"), error)
        logger.error("Error: %s", error)
        return JSONResponse({"detail": str(error)}, 503)

    paths: set[str] = set()
    app = FastAPI(
        title="bst_jax",
        summary="A service that ranks items, and learns from the events that it is sent.",
        lifespan=measuring,
        middleware=[Middleware(metrics.timing, paths), *guards(host, token)],
        exception_handlers={
            400: _refuse_unreadable_body,
            RequestValidationError: _refuse_body,
            UserError: _refuse_input,
            StateError: refuse_failed_write,
            OSError: refuse_failed_write,
        },
        responses={code: {"model": Refusal, "description": why} for code, why in _REFUSALS.items()},
        redoc_url=None,
        redirect_slashes=False,
    )
    Routes(live, metrics, quality).add_to(app.router)
    paths.update(app.openapi()["paths"])
    return app


async def _refuse_unreadable_body(_request: Request, error: Exception) -> JSONResponse:
    """Gives the cause that FastAPI leaves out, such as a wrong encoding or too deep a nesting."""
    return JSONResponse({"detail": f"The body cannot be read as JSON: {error.__cause__}."}, 400)


async def _refuse_body(_request: Request, error: Any) -> JSONResponse:
    """Names a body's first fault. FastAPI's own answer repeats the input, which may be a NaN."""
    return JSONResponse({"detail": describe_errors(error.errors(), error.body)}, 422)


async def _refuse_input(_request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 422)


async def _keep_measuring(live: LiveModel, quality: ServedQuality, metrics: Metrics) -> None:
    """Measures the served lists between the calls, one list at a time."""
    measured_run = None
    while True:
        await asyncio.sleep(_MEASURING_INTERVAL)
        try:
            run = live.status().run
            if run != measured_run:  # The wait is computed from the run's log, which takes a while.
                quality.label_wait = await asyncio.to_thread(lambda: live.model.label_wait)
                measured_run = run
            quality.drop_stale()
            while quality.measure_next(live.model):
                await asyncio.sleep(_PAUSE_AFTER_A_LIST)
        except Exception as error:
            metrics.failed("measure", error)
            logger.exception("Error: a served list could not be measured.")
