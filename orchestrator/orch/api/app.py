"""Builds and serves a controller's HTTP API, with the token and size checks before every route."""

import asyncio
import socket
from importlib.metadata import version

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer

from orch.api import live, metrics, routes
from orch.api.access import Guard
from orch.api.stored_runs import StoredRuns
from orch.api.tokens import Tokens
from orch.errors import InputError, OrchError, invalid_fields
from orch.sessions.controller import Controller
from orch.triggers.schedule import Scheduler
from orch.triggers.watch import Watcher
from orch_storage.errors import NotFoundError

# The most specific comes first.
_STATUS_CODES = {NotFoundError: 404, InputError: 400, OrchError: 503}
# This only describes the token in OpenAPI. The guard is what checks it.
_TOKEN = Depends(HTTPBearer(auto_error=False))


def create_app(
    controller: Controller,
    token: str,
    scheduler: Scheduler | None = None,
    watcher: Watcher | None = None,
    tokens_file: str | None = None,
) -> FastAPI:
    # FastAPI's own documentation pages load their scripts from the internet.
    app = FastAPI(title="orch", version=version("orch-profiler"), docs_url=None, redoc_url=None)
    app.state.controller, app.state.scheduler = controller, scheduler
    app.state.watcher, app.state.stored_runs = watcher, StoredRuns(controller)
    app.add_middleware(Guard, tokens=Tokens(token, tokens_file))
    app.include_router(routes.probes)
    app.include_router(live.router)
    app.include_router(metrics.router, dependencies=[_TOKEN])
    app.include_router(routes.router, prefix="/v1", dependencies=[_TOKEN])
    for kind in (OrchError, RequestValidationError):
        app.add_exception_handler(kind, _explain)
    return app


def serve(app: FastAPI, listener: socket.socket, certificate: str | None, key: str | None) -> None:
    config = uvicorn.Config(app, log_level="error", ssl_certfile=certificate, ssl_keyfile=key)
    _QuietServer(config).run([listener])


class _QuietServer(uvicorn.Server):
    """Wakes once a second, to set the Date header. Uvicorn's own wakes ten times as often."""

    async def main_loop(self) -> None:
        while not await self.on_tick(0):
            await asyncio.sleep(1)


def _explain(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        error = invalid_fields(error.errors())
    code = next(code for kind, code in _STATUS_CODES.items() if isinstance(error, kind))
    return JSONResponse({"error": str(error)}, code)
