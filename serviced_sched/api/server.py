"""The HTTP application, and the thread that serves it."""

import socket
import threading
import time

import msgspec
import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response

from serviced_sched import __version__
from serviced_sched.agent.agent import Agent
from serviced_sched.api import logs, routes
from serviced_sched.api.access import ThisAgent
from serviced_sched.api.operations import Operations
from serviced_sched.model.errors import HTTP_STATUS, BadInput, Denied, Problem, SchedulerError


def make_app(agent: Agent) -> FastAPI:
    # The stock documentation pages load their scripts from the internet.
    app = FastAPI(title="serviced-sched", version=__version__, docs_url=None, redoc_url=None)
    app.state.agent = agent
    app.state.operations = Operations(agent.store, agent.mirror, time.time)
    app.include_router(routes.router)
    app.include_router(logs.router)
    app.add_api_route("/healthz", healthz)
    app.add_api_route("/readyz", readyz)
    app.add_exception_handler(SchedulerError, _refusal)
    app.add_exception_handler(RequestValidationError, _refusal)
    return app


async def healthz(agent: ThisAgent) -> Response:
    """200 while the agent's loops turn, whatever the state of the store."""
    return _json(200 if agent.is_alive else 503, {"alive": agent.is_alive})


async def readyz(agent: ThisAgent) -> Response:
    """200 while the agent is in the cluster, as leader or not."""
    return _json(200 if agent.is_ready else 503, {"ready": agent.is_ready})


async def _refusal(_request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        faults = error.errors()
        error = BadInput(*(Problem(f["msg"], ".".join(map(str, f["loc"]))) for f in faults))
    status = next(code for kind, code in HTTP_STATUS.items() if isinstance(error, kind))
    problems = error.problems if isinstance(error, BadInput) else ()
    response = _json(status, {"error": str(error), "problems": problems})
    if isinstance(error, Denied):
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _json(status: int, body: object) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


class ApiServer:
    def __init__(self, agent: Agent, listener: socket.socket) -> None:
        config = uvicorn.Config(
            make_app(agent),
            log_config=None,
            log_level="error",
            access_log=False,
            lifespan="off",
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Returns at once; requests under way get a moment to finish."""
        self._server.should_exit = True
