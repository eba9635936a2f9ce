"""Tests the network paths between hosts, by calling the agents at both ends of each path."""

import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import httpx
import msgspec

from serviced_sched.agent.calls import AgentVerifier, explain_refusal
from serviced_sched.model.cluster import Member
from serviced_sched.model.host import Host
from serviced_sched.model.network import NETWORK_FAULT
from serviced_sched.model.network_paths import (
    MAX_PATHS,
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
from serviced_sched.security.tls import tls_error_behind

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
        with ThreadPoolExecutor(MAX_PATHS, "probe") as threads:
            calls = {
                name: threads.submit(self._call, name, kind, body(name) if body else None)
                for name in sorted(names)
            }
        return {name: found for name, call in calls.items() if (found := call.result())}

    def _call(self, name: str, kind: type[T], body: object) -> T | None:
        agent = self._agents[name]
        try:
            response = httpx.request(
                "POST" if body else "GET",
                agent.url + PROBES_ROUTE,
                content=msgspec.json.encode(body) if body else None,
                headers={"Authorization": f"Bearer {agent.secret}"},
                timeout=self._timeout,
                verify=self._verifier.context(name, agent),
                trust_env=False,
            )
            if response.is_success:
                return msgspec.json.decode(response.content, type=kind)
            problem = f"refused: {response.json()['error']}"
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            problem = "does not answer, so that TCP port may be blocked"
            if tls_error := tls_error_behind(error):
                problem = explain_refusal(tls_error, name, agent, "the ca-file")
        except (ValueError, KeyError, TypeError):
            problem = "does not answer like an agent"
        self.failures[name] = f"its agent at {agent.url} {problem}"
        return None
