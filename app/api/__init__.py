"""The HTTP API. It records jobs and serves their files; it never parses a model."""

import threading

from fastapi import APIRouter, Depends, FastAPI
from fastapi_offline import FastAPIOffline

from app.api import catalogue, files, health, jobs, me, openapi, page, problems, results, webhooks
from app.api.access import LocalOnly, identify
from app.api.access_log import AccessLog
from app.api.prefix import UnderPrefix
from app.api.waiting import Waiting
from compiler import __version__
from workers.service import Service


def create_app(service: Service, closing: threading.Event, prefix: str = "") -> FastAPI:
    """Once `closing` is set, requests that wait for a job are answered at once."""
    app: FastAPI = FastAPIOffline(
        title="Tensorkiln",
        summary="Compiles ONNX models into small, verified native libraries.",
        version=__version__,
        responses=problems.RESPONSES,
        exception_handlers=problems.HANDLERS,
        generate_unique_id_function=lambda route: route.name,
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
    )
    app.state.service = service
    app.state.waiting = Waiting(service.database, closing)
    app.add_middleware(UnderPrefix, default=prefix)
    app.add_middleware(LocalOnly, tokens=service.tokens)
    app.add_middleware(AccessLog)

    v1 = APIRouter(prefix="/v1", dependencies=[Depends(identify)])
    for routes in (jobs, results, files, webhooks, catalogue, me):
        v1.include_router(routes.router)
    app.include_router(v1)
    app.include_router(health.router)
    openapi.complete(app)
    app.include_router(page.router)
    return app
