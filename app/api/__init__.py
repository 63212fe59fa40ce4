"""The HTTP API. It records jobs and serves their files; it never parses a model."""

import threading

from fastapi import FastAPI

from app.api import catalogue, health, jobs, problems, results
from compiler import __version__
from workers.service import Service


def create_app(service: Service, closing: threading.Event) -> FastAPI:
    """Once `closing` is set, requests that wait for a job are answered at once."""
    app = FastAPI(
        title="Tensorkiln",
        summary="Compiles ONNX models into small, verified native libraries.",
        version=__version__,
        responses=problems.RESPONSES,
        exception_handlers=problems.HANDLERS,
        generate_unique_id_function=lambda route: route.name,
        redoc_url=None,
    )
    app.state.service = service
    app.state.closing = closing
    for routes in (jobs, results, catalogue, health):
        app.include_router(routes.router)
    return app
