"""Can containers on different hosts reach each other?

Gathers what the network's checks need, with whichever access doctor has.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from ipaddress import IPv4Network

import msgspec

from serviced_sched.agent.network.paths import STEPS, examine_paths
from serviced_sched.cli.deadline import Attempt
from serviced_sched.cli.doctor.findings import (
    RESTART,
    Finding,
    failed,
    listed,
    ok,
    skipped,
    warning,
)
from serviced_sched.cli.doctor.probes import ClusterFacts, HostFacts, StoreAnswer, Subject
from serviced_sched.client import Client, Denied, SchedulerError
from serviced_sched.model.network import DEFAULT_RANGE, NETWORK_FAULT
from serviced_sched.model.network_paths import LEAST_MTU, PathReport, PathResult
from serviced_sched.model.network_view import NetworkSettings
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.network.machine import read_machine
from serviced_sched.runtime.network.programs import missing_tools
from serviced_sched.runtime.network.traffic import overlapping
from serviced_sched.store.cache import StoreCache

_WAY_OUT = "or, to do without the cluster network, set `network: local`"
_TUNNELS = {"wireguard": "WireGuard", "vxlan": "VXLAN"}
_MOST_SHOWN = 5


def check_host_network(settings: NetworkSettings, address_range: str) -> Iterator[Finding]:
    """It needs no agent, so it also serves before the first start."""
    if not settings.sidecar:  # whose container has its own tools and rights
        if missing := missing_tools(needs_wireguard=settings.kind == "wireguard"):
            yield failed("network-host", missing, f"install them; {_WAY_OUT}")
            return
        if os.geteuid():
            message = "the cluster network needs root, and this user is not"
            yield warning("network-host", message, f"run the agent and doctor as root; {_WAY_OUT}")
    try:
        route = overlapping(IPv4Network(address_range), read_machine().routes)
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
    findings = list(_problems(hosts, members))
    yield from findings
    if not members:
        yield ok("network", "no host uses the cluster network")
    elif not findings:
        yield ok("network", f"on the cluster network: {listed(host.name for host in members)}")


def _problems(hosts: list[HostFacts], members: list[HostFacts]) -> Iterator[Finding]:
    faults, taken = defaultdict(list), defaultdict(list)
    for host in (host for host in hosts if host.state != "unreachable"):
        if fault := host.faults.get(NETWORK_FAULT):
            faults[fault].append(host.name)
        for port in host.taken_ports:
            taken[port].append(host.name)
    for fault, names in sorted(faults.items())[:_MOST_SHOWN]:
        fix = "fix that there; the agent then tries again by itself"
        yield failed("network", f"the network is down on {listed(names)}: {fault}", fix)
    for port, names in sorted(taken.items())[:_MOST_SHOWN]:
        yield warning(
            "network",
            f"ingress port {port} does not reach its service on {listed(names)}, "
            "where another program listens on it",
            f"stop the program that `ss -lntup sport = :{port.partition('/')[0]}` shows there, "
            "or publish another port",
        )
    if members and (local := [host.name for host in hosts if host.network == "local"]):
        yield warning(
            "network",
            f"containers on {listed(local)} have only the local network, so they and those on "
            f"{listed(host.name for host in members)} reach each other only by published ports",
            f"on the former, set `network: wireguard`, advertise an address that other hosts "
            f"reach, and run {RESTART}; or keep them in a pool of their own",
        )


def check_paths(report: PathReport) -> Iterator[Finding]:
    for name, reason in sorted(report.untested.items())[:_MOST_SHOWN]:
        fix = "fix that, and run doctor again"
        yield warning("network-path", f"the paths of {name} were not tested: {reason}", fix)
    closed = defaultdict(list)
    for path in report.paths:
        if path.verdict in ("blocked", "filtered"):
            closed[path.target, path.port, path.verdict].append(path)
        elif path.verdict == "unsent":
            yield failed(
                "network-path",
                f"{path.source} cannot send to {_port_of(path)}: {path.problem}",
                f"on {path.source}, allow outgoing UDP to port {path.port}, and check that it "
                f"has a route to {path.address}",
            )
    yield from (_closed_port(paths) for _, paths in sorted(closed.items()))
    passable = [p for p in report.paths if p.verdict in ("open", "fragmented", "too-small")]
    if not report.paths:
        why = "there are no two working hosts on the cluster network to test"
        yield skipped("network-path", why)
    elif len(passable) == len(report.paths):
        tested = {path.source for path in passable}
        rest = "; name others with --host" if len(tested) < report.hosts else ""
        message = f"{len(passable)} paths between {len(tested)} of {report.hosts} hosts are open"
        yield ok("network-path", message + rest)
    yield _mtu(passable) if passable else skipped("network-mtu", "no path is known to be open")


def _closed_port(paths: Sequence[PathResult]) -> Finding:
    path, sources = paths[0], listed(each.source for each in paths)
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
    return failed("network-path", f"{_port_of(path)} is blocked from {sources}: {cause}", fix)


def _port_of(path: PathResult) -> str:
    return f"UDP port {path.port} ({_TUNNELS[path.kind]}) of {path.target} at {path.address}"


def _mtu(paths: Sequence[PathResult]) -> Finding:
    if not (narrow := [path for path in paths if path.verdict != "open"]):
        sizes = listed({str(path.mtu) for path in paths})
        return ok("network-mtu", f"the open paths carry the containers' MTU of {sizes}")
    lost = [path for path in narrow if path.verdict == "too-small"]
    shown = lost or narrow
    message = (
        f"containers' packets of {max(path.mtu for path in shown)} bytes are "
        f"{'lost' if lost else 'fragmented, which is slow,'} from "
        + listed(f"{path.source} to {path.target}" for path in shown)
    )
    if working := min(path.working_mtu for path in narrow):
        hosts = listed({name for path in narrow for name in (path.source, path.target)})
        fix = (
            f"run the agents on {hosts} with `--network-mtu {working}` (`network-mtu` in the "
            "config file), or raise the MTU of the path"
        )
    else:
        fix = f"raise the MTU of the path, which does not carry even `--network-mtu {LEAST_MTU}`"
    return (failed if lost else warning)("network-mtu", message, fix)


_LONGEST_STEP = 30.0  # that the API allows


def examine_network(
    subject: Subject,
    facts: ClusterFacts | None,
    store: StoreAnswer | None,
    timeout: float,
    path_hosts: Sequence[str],
) -> Iterator[Finding]:
    """A cluster that does without the network gets one line about it."""
    cache = store.cache if store else None
    if subject.host and subject.host.network:
        address_range = cache.snapshot.settings.network_range if cache else DEFAULT_RANGE
        yield from check_host_network(subject.host.network, address_range)
    if not facts:
        return
    yield from check_network(facts)
    if not path_hosts and all(host.network == "local" for host in facts.hosts):
        return
    patience = 2 * timeout
    attempt = Attempt(partial(_test_paths, subject, cache, path_hosts, patience), patience)
    try:
        report = attempt.result(if_late=None)
    except Denied as error:  # the token is limited to some apps
        yield skipped("network-path", str(error))
        return
    except SchedulerError as error:
        fix = "run doctor on a host, or name another agent with --server"
        yield warning("network-path", f"the agent did not test the paths: {error}", fix)
        return
    if report:
        yield from check_paths(report)
    else:
        message = f"the test of the paths did not end in {patience:g} s"
        yield warning("network-path", message, "run doctor again with a longer --timeout")


def _test_paths(
    subject: Subject, cache: StoreCache | None, only: Sequence[str], patience: float
) -> PathReport | None:
    """Whoever reads the store may call the agents. With only a token, an agent does that."""
    step = min(patience / (STEPS + 1), _LONGEST_STEP)
    if cache and subject.host:
        origin = subject.host.settings.name
        return examine_paths(
            cache.snapshot.hosts, cache.agents, origin, only, subject.ca_file, step
        )
    with Client(subject.server, subject.token, timeout=patience, ca_file=subject.ca_file) as client:
        return msgspec.convert(client.network_paths(only, timeout=step), PathReport)
