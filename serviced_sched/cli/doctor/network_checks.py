"""Checks that containers on different hosts can reach each other."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from ipaddress import IPv4Network

import msgspec

from serviced_sched.agent.calls import AgentVerifier
from serviced_sched.agent.network.connectivity import STEPS, probe_paths
from serviced_sched.agent.network.protocol import DaemonFolder
from serviced_sched.cli.deadline import BackgroundCall
from serviced_sched.cli.doctor.findings import (
    RESTART,
    Finding,
    failed,
    format_names,
    ok,
    skipped,
    warning,
)
from serviced_sched.cli.doctor.probes import CheckScope, ClusterFacts, HostFacts, StoreAnswer
from serviced_sched.client import Client, Denied, SchedulerError
from serviced_sched.model.network import NETWORK_FAULT
from serviced_sched.model.network_paths import MIN_MTU, PathReport, PathResult
from serviced_sched.model.network_view import NetworkSettings
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.network.kernel_state import read_kernel_state
from serviced_sched.runtime.network.routing import overlapping_route
from serviced_sched.runtime.network.tools import missing_tools
from serviced_sched.store.cache import StoreCache
from serviced_sched.store.records import AUTHORITIES

_LOCAL_NETWORK_HINT = "or, to do without the cluster network, set `network: local`"
_TUNNELS = {"wireguard": "WireGuard", "vxlan": "VXLAN"}
_MAX_SHOWN = 5


_MAX_STEP_SECONDS = 30.0  # The API allows no more.


def check_host_network(settings: NetworkSettings, address_range: str) -> Iterator[Finding]:
    """Checks this host's tools and routes. It works before the agent's first start too."""
    if not settings.sidecar:  # A sidecar's container has its own tools and privileges.
        if missing := missing_tools(needs_wireguard=settings.kind == "wireguard"):
            yield failed("network-host", missing, f"install them; {_LOCAL_NETWORK_HINT}")
            return
        if os.geteuid():
            message = "the cluster network needs root, and this user is not"
            yield warning(
                "network-host", message, f"run the agent and doctor as root; {_LOCAL_NETWORK_HINT}"
            )
    try:
        route = overlapping_route(IPv4Network(address_range), read_kernel_state().routes)
    except RuntimeFailure as error:
        yield skipped("network-host", f"this host's routes could not be read: {error}")
        return
    if route:
        yield failed(
            "network-host",
            f"the cluster's address range {address_range} overlaps this host's route to {route}",
            "choose another with `serviced-sched config set network-range RANGE`",
        )
    else:
        tunnel = _TUNNELS[settings.kind]
        yield ok("network-host", f"this host uses {tunnel}; no route overlaps {address_range}")


def check_network(facts: ClusterFacts) -> Iterator[Finding]:
    hosts = [host for host in facts.hosts if "docker" in host.runtimes]
    members = [host for host in hosts if host.network != "local"]
    findings = list(_find_network_problems(hosts, members))
    yield from findings
    if not members:
        yield ok("network", "no host uses the cluster network")
    elif not findings:
        yield ok(
            "network", f"on the cluster network: {format_names(host.name for host in members)}"
        )


def check_paths(report: PathReport) -> Iterator[Finding]:
    for name, reason in sorted(report.untested.items())[:_MAX_SHOWN]:
        fix = "fix that, and run doctor again"
        yield warning("network-path", f"the paths of {name} were not tested: {reason}", fix)
    closed = defaultdict(list)
    for path in report.paths:
        if path.verdict in ("blocked", "filtered"):
            closed[path.target, path.port, path.verdict].append(path)
        elif path.verdict == "unsent":
            yield failed(
                "network-path",
                f"{path.source} cannot send to {_describe_port(path)}: {path.problem}",
                f"on {path.source}, allow outgoing UDP to port {path.port}, and check that it "
                f"has a route to {path.address}",
            )
    yield from (_report_closed_port(paths) for _, paths in sorted(closed.items()))
    passable = [p for p in report.paths if p.verdict in ("open", "fragmented", "too-small")]
    if not report.paths:
        why = "there are no two working hosts on the cluster network to test"
        yield skipped("network-path", why)
    elif len(passable) == len(report.paths):
        tested = {path.source for path in passable}
        rest = "; name others with --host" if len(tested) < report.hosts else ""
        message = f"{len(passable)} paths between {len(tested)} of {report.hosts} hosts are open"
        yield ok("network-path", message + rest)
    yield (
        _check_mtu(passable) if passable else skipped("network-mtu", "no path is known to be open")
    )


def run_network_checks(
    scope: CheckScope,
    facts: ClusterFacts | None,
    store: StoreAnswer | None,
    timeout: float,
    path_hosts: Sequence[str],
) -> Iterator[Finding]:
    """Runs every network check that applies. A cluster without the network gets one line."""
    cache = store.cache if store else None
    if scope.host and scope.host.network:
        daemon = DaemonFolder.of_agent(scope.host.settings.data_dir, scope.host.settings.name)
        address_range = (
            cache.snapshot.settings.network_range if cache else daemon.saved_view().range
        )
        yield from check_host_network(scope.host.network, address_range)
    if not facts:
        return
    yield from check_network(facts)
    if not path_hosts and all(host.network == "local" for host in facts.hosts):
        return
    time_limit = 2 * timeout
    call = BackgroundCall(partial(_test_paths, scope, cache, path_hosts, time_limit), time_limit)
    try:
        report = call.result(if_late=None)
    except Denied as error:  # The token is limited to some apps.
        yield skipped("network-path", str(error))
        return
    except SchedulerError as error:
        fix = "run doctor on a host, or name another agent with --server"
        yield warning("network-path", f"the agent did not test the paths: {error}", fix)
        return
    if report:
        yield from check_paths(report)
    else:
        message = f"the test of the paths did not end in {time_limit:g} s"
        yield warning("network-path", message, "run doctor again with a longer --timeout")


def _find_network_problems(hosts: list[HostFacts], members: list[HostFacts]) -> Iterator[Finding]:
    faults, taken = defaultdict(list), defaultdict(list)
    for host in (host for host in hosts if host.state != "unreachable"):
        if fault := host.faults.get(NETWORK_FAULT):
            faults[fault].append(host.name)
        for port in host.taken_ports:
            taken[port].append(host.name)
    for fault, names in sorted(faults.items())[:_MAX_SHOWN]:
        fix = "fix that there; the agent then tries again by itself"
        yield failed("network", f"the network is down on {format_names(names)}: {fault}", fix)
    for port, names in sorted(taken.items())[:_MAX_SHOWN]:
        yield warning(
            "network",
            f"ingress port {port} does not reach its service on {format_names(names)}, "
            "where another program listens on it",
            f"stop the program that `ss -lntup sport = :{port.partition('/')[0]}` shows there, "
            "or publish another port",
        )
    if members and (local := [host.name for host in hosts if host.network == "local"]):
        yield warning(
            "network",
            f"containers on {format_names(local)} have only the local network, so they and those "
            f"on {format_names(host.name for host in members)} reach each other only by "
            "published ports",
            f"on the former, set `network: wireguard`, advertise an address that other hosts "
            f"reach, and run {RESTART}; or keep them in a pool of their own",
        )


def _report_closed_port(paths: Sequence[PathResult]) -> Finding:
    path, sources = paths[0], format_names(each.source for each in paths)
    if path.verdict == "filtered":
        cause = f"{path.target}'s own firewall drops it"
        fix = (
            f"on {path.target}, allow incoming UDP port {path.port} from the other hosts, "
            f"like `ufw allow from NETWORK to any port {path.port} proto udp`"
        )
    else:
        cause = f"it does not reach {path.target}"
        fix = (
            f"allow UDP to {path.address} port {path.port} in the security groups and firewalls "
            "between the hosts"
        )
    return failed("network-path", f"{_describe_port(path)} is blocked from {sources}: {cause}", fix)


def _describe_port(path: PathResult) -> str:
    return f"UDP port {path.port} ({_TUNNELS[path.kind]}) of {path.target} at {path.address}"


def _check_mtu(paths: Sequence[PathResult]) -> Finding:
    if not (limited := [path for path in paths if path.verdict != "open"]):
        sizes = format_names({str(path.mtu) for path in paths})
        return ok("network-mtu", f"the open paths carry the containers' MTU of {sizes}")
    lost = [path for path in limited if path.verdict == "too-small"]
    shown = lost or limited
    message = (
        f"containers' packets of {max(path.mtu for path in shown)} bytes are "
        f"{'lost' if lost else 'fragmented, which is slow,'} from "
        + format_names(f"{path.source} to {path.target}" for path in shown)
    )
    if working := min(path.working_mtu for path in limited):
        hosts = format_names({name for path in limited for name in (path.source, path.target)})
        fix = (
            f"run the agents on {hosts} with `--network-mtu {working}` (`network-mtu` in the "
            "config file), or raise the MTU of the path"
        )
    else:
        fix = f"raise the MTU of the path, which does not carry even `--network-mtu {MIN_MTU}`"
    return (failed if lost else warning)("network-mtu", message, fix)


def _test_paths(
    scope: CheckScope, cache: StoreCache | None, only: Sequence[str], time_limit: float
) -> PathReport | None:
    """Calls the agents directly if the store is readable. Otherwise it asks one agent to do so."""
    step = min(time_limit / (STEPS + 1), _MAX_STEP_SECONDS)
    if cache and scope.host:
        origin = scope.host.settings.name
        authority = cache.table(AUTHORITIES).get("hosts")
        own = identity.key_pair if (identity := scope.host.settings.identity) else None
        verifier = AgentVerifier(scope.ca_file, lambda: authority.bundle if authority else "", own)
        return probe_paths(cache.snapshot.hosts, cache.agents, origin, only, verifier, step)
    with Client(scope.destination, timeout=time_limit) as client:
        return msgspec.convert(client.network_paths(only, timeout=step), PathReport)
