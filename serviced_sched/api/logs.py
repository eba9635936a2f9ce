"""Serves logs. Only a host's own worker can read them, so other agents relay the request to it."""

from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Annotated, NamedTuple

import anyio
import msgspec
from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.responses import StreamingResponse
from msgspec.structs import replace

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.calls import AgentVerifier, RemoteAgent, ask_all
from serviced_sched.agent.worker.logs import LogOptions, read_live, select_kept_lines
from serviced_sched.api.auth import CallerToken, ThisAgent, require_agent
from serviced_sched.api.openapi import text_answer
from serviced_sched.api.parameters import NamesQuery
from serviced_sched.api.routing import allow, operator_router, serves
from serviced_sched.api.streaming import find_agent, read_in_thread, start_stream
from serviced_sched.model.errors import Forbidden, NotFound, Unreachable
from serviced_sched.model.logs import KeptLog, KeptLogList
from serviced_sched.model.names import is_run_key, split_key
from serviced_sched.operations.logs import LogListRequest, list_logs
from serviced_sched.operations.operation import Access
from serviced_sched.operations.permissions import check_app
from serviced_sched.operations.visibility import check_instance_visible
from serviced_sched.runtime.interface import RuntimeFailure

router = APIRouter()
_for_operators = operator_router()
_for_agents = APIRouter(
    prefix="/internal", dependencies=[Depends(require_agent)], include_in_schema=False
)

_LIST_SECONDS = 5.0
_SILENCE_SECONDS = 30.0  # A frozen worker must not hold up the other hosts' logs for long.
_LAST_TIME = 2**33
_AssignmentId = Annotated[str, Path(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}-[0-9]{1,18}$")]
_Names = Annotated[list[str], Query(default_factory=list)]


class _LogRequest(NamedTuple):
    options: LogOptions
    kept: bool
    number: int | None


async def _log_request(
    tail: Annotated[int | None, Query(ge=0, le=10**9, description="Only the last N lines")] = None,
    follow: bool = False,
    since: Annotated[
        float | None, Query(ge=0, le=_LAST_TIME, description="Only lines from this time on")
    ] = None,
    timestamps: Annotated[bool, Query(description="Put its time before each line")] = False,
    kept: Annotated[bool, Query(description="If the container is gone, its kept output")] = False,
    number: Annotated[
        int | None, Query(ge=1, le=10**9, description="The kept output with this `number`")
    ] = None,
) -> _LogRequest:
    return _LogRequest(LogOptions(tail, follow, since, timestamps), kept or bool(number), number)


_Wanted = Annotated[_LogRequest, Depends(_log_request)]


@_for_operators.get("/logs", name="log_list")
@serves(list_logs)
def log_list(
    service: NamesQuery,
    app: str | None = None,
    max_hosts: Annotated[
        int | None, Query(ge=1, le=10**9, description="Ask only the N likeliest hosts")
    ] = None,
) -> LogListRequest:
    """Lists the containers whose output can be read, both present and removed ones."""
    return LogListRequest(service, app, max_hosts)


@_for_operators.get(
    "/instances/{id}/logs",
    response_class=StreamingResponse,
    responses={200: text_answer("application/octet-stream", "The output, as it was written")},
)
@allow(Access("viewer", per_app=True))
async def logs(
    request: Request,
    agent: ThisAgent,
    token: CallerToken,
    id: _AssignmentId,
    wanted: _Wanted,
) -> StreamingResponse:
    """Returns the output of the container or process with this `id`."""
    host, _, serial = id.rpartition("-")
    is_known = True  # whether the store shows that the token may see this id
    if token.apps:
        cluster = request.app.state.operations.view(token)
        try:
            await anyio.to_thread.run_sync(check_instance_visible, cluster, id)
        except Forbidden:
            if not wanted.kept:
                raise
            is_known = False
    try:
        if host == agent.config.name:
            chunks = read_in_thread(_read_own_log(agent, int(serial), wanted, token.apps))
        else:
            query = wanted.options._asdict() | {"kept": wanted.kept, "number": wanted.number}
            chunks = (await find_agent(agent, host)).relay(
                f"/internal/{'logs' if is_known else 'logs-of-apps'}/{serial}",
                query=query | {"app": list(token.apps)},
                timeout=None if wanted.options.follow else _SILENCE_SECONDS,
            )
        return await start_stream(request, chunks)
    except NotFound:
        if not is_known:  # The token must not learn whether another app has this id.
            check_app(token, None)
        raise


# Version 0.1.0 ignores `app`. So where only `app` protects a log, the path is one that it lacks.
@_for_agents.get("/logs/{serial}")
@_for_agents.get("/logs-of-apps/{serial}")
async def own_log(
    request: Request, agent: ThisAgent, serial: int, wanted: _Wanted, app: _Names
) -> StreamingResponse:
    chunks = read_in_thread(_read_own_log(agent, serial, wanted, app))
    return await start_stream(request, chunks)


@_for_agents.get("/kept-logs")
def own_kept_logs(agent: ThisAgent, service: _Names, app: str | None = None) -> Response:
    answer = _list_own_kept_logs(agent, service, app)
    return Response(msgspec.json.encode(answer), media_type="application/json")


router.include_router(_for_operators)
router.include_router(_for_agents)


def find_kept_logs(
    agent: Agent, hosts: Sequence[str], services: list[str], app: str | None
) -> tuple[dict[str, list[KeptLog]], dict[str, str]]:
    """Asks workers for their logs of some services, or of an app. Also returns who failed, and why.

    The times are by this agent's clock, so that logs from different hosts can be put in order.
    """

    def ask(worker: RemoteAgent) -> list[KeptLog]:
        if worker.host == agent.config.name:
            return _list_own_kept_logs(agent, services, app).logs
        sent = agent.clock()
        answer = worker.call(
            "/internal/kept-logs",
            KeptLogList,
            query={"service": services, "app": app},
            timeout=_LIST_SECONDS,
        )
        # A clock that showed a time within the call is taken to be right.
        skew = answer.now - min(max(answer.now, sent), agent.clock())
        return [
            replace(
                each,
                ended_at=each.ended_at - skew,
                started_at=each.started_at and each.started_at - skew,
            )
            for each in answer.logs
        ]

    with agent.cache.current(fresh=False) as cache:
        members = {host: each for host in hosts if (each := cache.agents.get(host)) and each.url}
    verifier = AgentVerifier.of_agent(agent.config, agent.store)
    workers = (RemoteAgent(host, member, verifier) for host, member in members.items())
    found, failures = ask_all(workers, ask, _LIST_SECONDS)
    return found, {
        host: f"host {host} is unreachable" for host in hosts if host not in members
    } | failures


def _list_own_kept_logs(agent: Agent, services: Sequence[str], app: str | None) -> KeptLogList:
    if not agent.kept_logs:
        raise Unreachable(f"the worker of {agent.config.name} has not started")
    keys = set(services)
    found = agent.kept_logs.find(
        lambda each: (
            each.service in keys
            or (split_key(each.service)[0] == app and not is_run_key(each.service))
        )
    )
    return KeptLogList(agent.clock(), found)


def _read_own_log(
    agent: Agent, serial: int, wanted: _LogRequest, apps: Sequence[str]
) -> Generator[bytes, None, None]:
    """With `apps`, any other app's log counts as missing."""

    def is_allowed(service: str) -> bool:
        return not apps or split_key(service)[0] in apps

    def read_kept() -> bytes | None:
        if not (wanted.kept and agent.kept_logs):
            return None
        found = agent.kept_logs.find(
            lambda each: (
                each.serial == serial
                and wanted.number in (None, each.number)
                and is_allowed(each.service)
            )
        )
        stamped = agent.kept_logs.read(found[-1]) if found else None
        return None if stamped is None else select_kept_lines(stamped, wanted.options)

    has_begun = False
    try:
        live = None if wanted.number else agent.find_assignment(serial)
        if live and is_allowed(live[1].service):
            with closing(read_live(*live, wanted.options)) as chunks:
                for chunk in chunks:
                    has_begun = True
                    yield chunk
            return
    except RuntimeFailure as error:
        # The container may have been removed just now, and a kept log needs no runtime.
        if has_begun or (kept := read_kept()) is None:
            raise Unreachable(f"{agent.config.name}: {error}") from error
    else:
        if (kept := read_kept()) is None:
            why = "or its output is no longer kept" if wanted.kept else "or is gone"
            raise NotFound(f"{agent.config.name}-{serial} has no logs: it has not started, {why}")
    yield kept
