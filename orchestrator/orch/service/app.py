"""Builds the HTTP API around a controller."""

from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from orch.control.controller import Controller
from orch.errors import InputError, OrchError, invalid_fields
from orch.service.guard import Guard
from orch.service.routes import health, jobs, sessions, stored
from orch_storage.errors import NotFoundError, StoreError

_STATUS_CODES = {InputError: 400, NotFoundError: 404, OrchError: 503, StoreError: 503}


def create_app(controller: Controller, token: str) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from the internet.
    app = FastAPI(title="orch", version=version("orch-profiler"), docs_url=None, redoc_url=None)
    app.state.controller = controller
    app.add_middleware(Guard, token=token)
    app.include_router(health.router)
    for routes in (jobs, sessions, stored):
        app.include_router(routes.router, prefix="/v1")
    for kind in (*_STATUS_CODES, RequestValidationError):
        app.add_exception_handler(kind, _explain)
    return app


def _explain(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        error = invalid_fields(error.errors())
    code = next(code for kind, code in _STATUS_CODES.items() if isinstance(error, kind))
    return JSONResponse({"error": str(error)}, code)
