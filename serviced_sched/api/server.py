"""The HTTP application, and the thread that serves it."""

import asyncio
import socket
import ssl
import threading
import time
from functools import partial
from typing import Any

import anyio
import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from serviced_sched import __version__
from serviced_sched.agent.agent import Agent
from serviced_sched.agent.config import AgentConfig
from serviced_sched.api import (
    blob_transfer,
    connections,
    errors,
    logs,
    metrics,
    volume_sizes,
    worker_images,
)
from serviced_sched.api.auth import ThisAgent
from serviced_sched.api.dashboard.overview import OverviewCache
from serviced_sched.api.forwarding import ForwardToSchedulers
from serviced_sched.api.openapi import ERRORS, DescribedApp, Responses, json_answer
from serviced_sched.api.peers import with_peer
from serviced_sched.api.read_only_store import ReadOnlyStore
from serviced_sched.api.routes import (
    backups,
    blobs,
    cluster,
    dashboard,
    debug,
    endpoints,
    gateway,
    grants,
    hosts,
    identities,
    jobs,
    joining,
    network,
    rebalance,
    recommendations,
    redundancy,
    runs,
    schedules,
    secrets,
    services,
    stats,
    tokens,
    transfers,
    volumes,
)
from serviced_sched.api.web_sockets import DebugLimits
from serviced_sched.model import api
from serviced_sched.operations.builds.finder import BuildFinder
from serviced_sched.operations.commit import Committer
from serviced_sched.operations.operation import AgentContext
from serviced_sched.operations.runner import Operations
from serviced_sched.operations.value_hider import ValueHider
from serviced_sched.runtime.common import HANG_UP_SECONDS
from serviced_sched.security.host_server import host_server_context
from serviced_sched.security.tls import renewing_context
from serviced_sched.store.interface import MAX_COMMIT_BYTES

_MAX_HEADER_BYTES = 64 * 1024
_GROUPS = (
    services,
    cluster,
    endpoints,
    stats,
    recommendations,
    hosts,
    rebalance,
    dashboard,
    redundancy,
    jobs,
    runs,
    schedules,
    tokens,
    identities,
    joining,
    volumes,
    grants,
    secrets,
    backups,
    logs,
    network,
    worker_images,
    volume_sizes,
    blobs,
    blob_transfer,
    metrics,
)


def make_app(agent: Agent) -> FastAPI:
    # The stock documentation pages load their scripts from the internet.
    app = DescribedApp(
        title="serviced-sched",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    context = _context_of(agent)
    store = agent.store if agent.config.stores_commands else ReadOnlyStore(agent)
    operations = Operations(store, agent.cache, time.time, context)
    agent.yield_to(operations.is_rushed)
    app.state.agent, app.state.operations = agent, operations
    app.state.views_factory = context.views_factory
    app.state.overviews = OverviewCache(
        agent.cache, context.views_factory, control_plane=lambda: operations.view().control_plane()
    )
    app.state.path_tests = anyio.CapacityLimiter(1)
    # Hosts that join or renew wait their turn, and leave the other threads to operators.
    app.state.admissions = Committer(store, agent.cache, time.time)
    app.state.join_threads = anyio.CapacityLimiter(2)
    app.state.renewal_threads = anyio.CapacityLimiter(2)
    app.state.stopping = threading.Event()  # Streams that never end by themselves watch it.
    app.state.transfer_threads = anyio.CapacityLimiter(blob_transfer.TRANSFER_THREADS)
    app.state.host_sockets = gateway.HostSockets()
    app.state.debug_limits = DebugLimits()
    for group in _GROUPS:
        app.include_router(group.router, responses=ERRORS)
    app.include_router(dashboard.pages)
    app.include_router(gateway.router)
    app.include_router(debug.router)
    app.include_router(transfers.router)
    app.add_api_route("/healthz", healthz, responses=_probe_answers(api.Liveness))
    app.add_api_route("/readyz", readyz, responses=_probe_answers(api.Readiness))
    errors.install(app)
    if agent.config.identity and "scheduler" not in agent.config.roles:
        app.add_middleware(ForwardToSchedulers, agent, agent.config.identity)
    return app


def _context_of(agent: Agent) -> AgentContext:
    finder = BuildFinder(agent.cache, partial(worker_images.connect_to_workers, agent))
    return AgentContext(
        name=agent.config.name,
        store_name=agent.store_name,
        is_one_machine=bool(agent.config.machine),
        manages_zookeeper=agent.manages_zookeeper,
        retry=agent.patience.retry,
        keyring=agent.keyring,
        cluster_id=lambda: joined.id if (joined := agent.membership.cluster) else None,
        find_builds=finder.find,
        secure_artifacts=agent.artifacts.copies.secure,
        find_lost_artifacts=agent.artifacts.copies.find_lost,
        find_hosts_with_image=finder.find_hosts_with_image,
        collect_samples=agent.samples.collect,
        find_kept_logs=partial(logs.find_kept_logs, agent),
        measure_volumes=partial(volume_sizes.measure_volumes, agent),
        value_hider=ValueHider(*agent.config.secret_keys[:1]),
    )


def _probe_answers(kind: type) -> Responses:
    return {200: json_answer(kind, "Yes"), 503: json_answer(kind, "No")}


async def healthz(agent: ThisAgent) -> JSONResponse:
    """Returns 200 while the agent's loops are running, even if the store is down."""
    return _probe_response("alive", agent.is_alive)


async def readyz(agent: ThisAgent) -> JSONResponse:
    """Returns 200 while the agent is a member of the cluster, whether or not it is the leader."""
    return _probe_response("ready", agent.is_ready)


def _probe_response(name: str, is_ok: bool) -> JSONResponse:
    return JSONResponse({name: is_ok}, 200 if is_ok else 503)


class _HttpProtocol(HttpToolsProtocol):
    """Tells routes about the peer. It also limits headers, since httptools buffers any amount."""

    _header_bytes = 0  # received since the last part of a body, or since the end of a request

    def __init__(self, listener: connections.Listener, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._listener = listener

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = with_peer(self.app_state, transport)  # A WebSocket inherits it.
        descriptor = transport.get_extra_info("socket").fileno()
        self.app_state[connections.STATE_KEY] = self._listener.idle.get(descriptor)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response("The request's headers are too long.")

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()


def _tls_context(config: AgentConfig) -> ssl.SSLContext | None:
    if config.identity:
        return host_server_context(config.identity, config.key_pair)
    return renewing_context(config.key_pair) if config.key_pair else None


class ApiServer:
    def __init__(self, agent: Agent, listener: socket.socket) -> None:
        # Loaded here, so that a bad certificate fails the caller and not the server's thread.
        context = _tls_context(agent.config)
        listener = connections.Listener(listener)
        self._agent, self._app = agent, make_app(agent)
        config = uvicorn.Config(
            connections.KeepWhileInUse(self._app),
            http=partial(_HttpProtocol, listener),  # type: ignore[arg-type]
            loop="asyncio",
            ws="websockets-sansio",
            ws_max_size=2 * MAX_COMMIT_BYTES,
            ws_ping_interval=None,  # Hosts send pings of their own.
            ws_per_message_deflate=False,
            log_config=None,
            log_level="error",
            access_log=False,
            lifespan="off",
            timeout_graceful_shutdown=1,
            timeout_keep_alive=30,  # longer than clients keep an idle connection
            ssl_context_factory=(lambda *_: context) if context else None,
        )
        self._server = uvicorn.Server(config)
        self._artifacts = agent.artifacts  # Its loops do their work through the agents' APIs.
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)

    def start(self) -> None:
        self._thread.start()
        self._artifacts.start()
        self._agent.start_measuring()

    def stop(self) -> None:
        """Asks the server to stop, and returns at once. Open requests get a moment to finish."""
        self._app.state.stopping.set()
        self._server.should_exit = True
        self._artifacts.stop()

    def wait_for_commands(self) -> None:
        """Waits, after `stop`, until the commands of the debugging sessions have been ended."""
        self._app.state.debug_limits.wait_for_commands(2 * HANG_UP_SECONDS)
