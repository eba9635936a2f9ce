"""Lets an agent ask workers how large their volumes are. This holds the client and its route."""

from collections.abc import Mapping, Sequence
from concurrent.futures import wait

import anyio
from fastapi import APIRouter, Depends, Request, Response

from serviced_sched.agent.agent import Agent
from serviced_sched.agent.calls import AgentVerifier, RemoteAgent, ask_all
from serviced_sched.api.auth import ThisAgent, require_agent
from serviced_sched.api.blob_transfer import json_response, read_body
from serviced_sched.model.storage import MeasuredVolume, VolumeToMeasure

_ROUTE = "/internal/volume-sizes"
_MEASURING_SECONDS = 10.0

router = APIRouter(dependencies=[Depends(require_agent)], include_in_schema=False)


def measure_volumes(
    agent: Agent, wanted: Mapping[str, Sequence[VolumeToMeasure]]
) -> dict[str, list[MeasuredVolume]]:
    """Returns the sizes that are known in time. The workers report the others when they can."""

    def ask(worker: RemoteAgent) -> list[MeasuredVolume]:
        if worker.host == agent.config.name:
            return _measure_own(agent, wanted[worker.host])
        kind, seconds = list[MeasuredVolume], _MEASURING_SECONDS + 2
        return worker.call(_ROUTE, kind, timeout=seconds, body=wanted[worker.host])

    with agent.cache.current(fresh=False) as cache:
        members = {host: cache.agents[host] for host in wanted if host in cache.agents}
    verifier = AgentVerifier.of_agent(agent.config, agent.store)
    workers = (RemoteAgent(host, member, verifier) for host, member in members.items())
    return ask_all(workers, ask, _MEASURING_SECONDS + 3).answers


@router.post(_ROUTE)
async def volume_sizes(request: Request, agent: ThisAgent) -> Response:
    volumes = await read_body(request, list[VolumeToMeasure])
    return json_response(await anyio.to_thread.run_sync(_measure_own, agent, volumes))


def _measure_own(agent: Agent, volumes: Sequence[VolumeToMeasure]) -> list[MeasuredVolume]:
    if not agent.worker:
        return []
    measuring = [agent.worker.transfers.begin_measuring(each) for each in volumes]
    done = wait(measuring, _MEASURING_SECONDS).done
    return [each.result() for each in measuring if each in done and not each.exception()]
