"""Tests the network paths between hosts, by calling the agents at both ends of each path."""

import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

from serviced_sched.agent.calls import AgentVerifier, RemoteAgent, ask_all
from serviced_sched.model.cluster import Member
from serviced_sched.model.host import Host
from serviced_sched.model.network import NETWORK_FAULT
from serviced_sched.model.network_paths import (
    PROBES_PER_PATH,
    Arrivals,
    PathReport,
    PathResult,
    ProbeBatch,
    SendResult,
    choose_paths,
    classify_path,
    tunnel_between,
)

T = TypeVar("T")

PROBES_ROUTE = "/internal/network-probes"
STEPS = 3  # the targets begin to listen, the sources send, and the targets report what arrived


def probe_paths(
    hosts: Mapping[str, Host],
    agents: Mapping[str, Member],
    origin: str,
    only: Collection[str],
    verifier: AgentVerifier,
    timeout: float,
) -> PathReport:
    """Tests the hosts in `only`, or all hosts if it is empty. `timeout` is for each step."""
    obstacles = {name: _why_untestable(hosts.get(name), agents) for name in only or hosts}
    testable = [name for name, obstacle in obstacles.items() if not obstacle]
    calls = _AgentCalls(agents, verifier, timeout)
    calls.failures |= {name: obstacles[name] for name in only if obstacles[name]}
    chosen = choose_paths(testable, origin)
    listening = calls.call_all({target for _, target in chosen}, Arrivals)
    batches: dict[str, dict[str, ProbeBatch]] = {}  # by source and target
    for source, target in chosen:
        if source in listening and target in listening:
            batch = _batch(hosts[source], hosts[target], listening[target].key)
            batches.setdefault(source, {})[target] = batch
    sent = calls.call_all(batches, SendResult, lambda source: list(batches[source].values()))
    arrived = calls.call_all({target for source in sent for target in batches[source]}, Arrivals)
    for name in arrived:
        if arrived[name].key != listening[name].key:
            calls.failures[name] = "its network daemon restarted during the test"
    paths = (
        _result(source, target, batch, outcome.mtu, problem, arrived[target])
        for source, outcome in sent.items()
        for (target, batch), problem in zip(batches[source].items(), outcome.problems, strict=False)
        if target not in calls.failures
    )
    return PathReport(len(testable), tuple(paths), calls.failures)


def _why_untestable(host: Host | None, agents: Collection[str]) -> str:
    if not host:
        return "there is no such host"
    if not host.network:
        return "it does not have the cluster network"
    if host.name not in agents:
        return "its agent does not run"
    return host.faults.get(NETWORK_FAULT, "")


def _batch(source: Host, target: Host, key: int) -> ProbeBatch:
    assert source.network
    assert target.network
    kind, port = tunnel_between(source.network, target.network)
    first_id = secrets.randbelow(2**32 - PROBES_PER_PATH)
    return ProbeBatch(target.address, port, kind, key, first_id)


def _result(
    source: str, target: str, batch: ProbeBatch, mtu: int, problem: str, arrivals: Arrivals
) -> PathResult:
    outcome, working = classify_path(mtu, batch.first_id, arrivals)
    where = batch.address, batch.port, batch.kind
    return PathResult(
        source, target, *where, "unsent" if problem else outcome, mtu, working, problem
    )


class _AgentCalls:
    def __init__(
        self, agents: Mapping[str, Member], verifier: AgentVerifier, timeout: float
    ) -> None:
        self.failures: dict[str, str] = {}  # by host
        self._agents, self._verifier, self._timeout = agents, verifier, timeout

    def call_all(
        self, names: Iterable[str], kind: type[T], body: Callable[[str], object] | None = None
    ) -> dict[str, T]:
        """Calls the hosts' agents in parallel. Returns the answers of those that gave one."""

        def ask(agent: RemoteAgent) -> T:
            content = body(agent.host) if body else None
            return agent.call(PROBES_ROUTE, kind, timeout=self._timeout, body=content)

        agents = [RemoteAgent(name, self._agents[name], self._verifier) for name in sorted(names)]
        answers, failures = ask_all(agents, ask, self._timeout)
        self.failures |= failures
        return answers
