"""The routes that test the paths between hosts."""

from typing import Annotated, Any

import anyio
import msgspec
from fastapi import APIRouter, Depends, Query, Request
from msgspec.structs import replace

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.calls import AgentVerifier
from serviced_sched.agent.dns.resolver import resolve_host
from serviced_sched.agent.network import protocol
from serviced_sched.agent.network.connectivity import PROBES_ROUTE, probe_paths
from serviced_sched.api.auth import ThisAgent, require_agent
from serviced_sched.api.openapi import json_answer
from serviced_sched.api.parameters import MAX_NAMES
from serviced_sched.api.routing import allow, operator_router
from serviced_sched.model import api
from serviced_sched.model.errors import BadInput, Unreachable
from serviced_sched.model.network_paths import MAX_PATHS, PathReport, ProbeBatch, SendResult
from serviced_sched.operations.operation import Access
from serviced_sched.runtime.network.probes import send_probes

router = APIRouter()
_for_operators = operator_router()
_for_agents = APIRouter(dependencies=[Depends(require_agent)], include_in_schema=False)

_ProbeBatches = Annotated[list[ProbeBatch], msgspec.Meta(max_length=MAX_PATHS)]
_Hosts = Annotated[list[str], Query(max_length=MAX_NAMES, description="Test only these")]
_Timeout = Annotated[float, Query(gt=0, le=30, description="Seconds, for each call of an agent")]


@_for_operators.get("/network/paths", responses={200: json_answer(api.NetworkPaths)})
@allow(Access("viewer"))
async def network_paths(
    request: Request,
    agent: ThisAgent,
    host: _Hosts = [],  # noqa: B006 (FastAPI copies it)
    timeout: _Timeout = 5,
) -> Any:
    """Sends probes between hosts' tunnel ports, and says what arrived."""
    # The test calls this agent's own routes, so it must not use a thread that they need.
    one_at_a_time = request.app.state.path_tests
    report = await anyio.to_thread.run_sync(
        _test_paths, agent, host, timeout, limiter=one_at_a_time
    )
    return msgspec.to_builtins(report)


@_for_agents.get(PROBES_ROUTE)
def arrivals(agent: ThisAgent) -> Any:
    status = _ask_daemon(agent, protocol.Request("probes"))
    if not status.arrivals:
        raise Unreachable(status.fault)
    return msgspec.to_builtins(status.arrivals)


@_for_agents.post(PROBES_ROUTE)
async def send(request: Request, agent: ThisAgent) -> Any:
    try:
        batches = msgspec.json.decode(await request.body(), type=_ProbeBatches)
    except msgspec.DecodeError as error:
        raise BadInput(str(error)) from error
    return msgspec.to_builtins(await anyio.to_thread.run_sync(_resolve_and_send, agent, batches))


router.include_router(_for_operators)
router.include_router(_for_agents)


def _test_paths(agent: Agent, only: list[str], timeout: float) -> PathReport:
    with agent.cache.current() as cache:
        hosts, agents = dict(cache.snapshot.hosts), dict(cache.agents)
    verifier = AgentVerifier.of_agent(agent.config, agent.store)
    return probe_paths(hosts, agents, agent.config.name, only, verifier, timeout)


def _resolve_and_send(agent: Agent, batches: list[ProbeBatch]) -> SendResult:
    mtu = _ask_daemon(agent, protocol.Request()).mtu
    addresses = [resolve_host(batch.address) for batch in batches]
    resolved = [
        replace(batch, address=ip) for batch, ip in zip(batches, addresses, strict=True) if ip
    ]
    problems = iter(send_probes(resolved, mtu, agent.config.address))
    return SendResult(
        mtu, tuple(next(problems) if ip else "the name is unknown" for ip in addresses)
    )


def _ask_daemon(agent: Agent, request: protocol.Request) -> protocol.Status:
    try:
        return protocol.DaemonFolder.of_agent(agent.config.data_dir, agent.config.name).request(
            request
        )
    except OSError as error:
        raise Unreachable("its network daemon does not answer") from error
