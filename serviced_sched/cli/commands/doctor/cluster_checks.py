"""Can the cluster schedule and run anything?"""

import ipaddress
from collections import defaultdict
from collections.abc import Iterator
from urllib.parse import urlsplit

from serviced_sched.cli.commands.doctor.facts import ClusterFacts
from serviced_sched.cli.commands.doctor.findings import (
    RESTART,
    SEE_LOG,
    Finding,
    failed,
    listed,
    ok,
    warning,
)
from serviced_sched.model.membership import FORMAT_VERSION
from serviced_sched.model.upgrade import next_step

CLUSTER_CHECKS = ("leader", "versions", "hosts", "addresses", "records")
ADVERTISE = "set `listen` to an address that other hosts reach, and `advertise` if they use another"


def check_cluster(facts: ClusterFacts, own_version: str) -> Iterator[Finding]:
    yield _leader(facts)
    yield _versions(facts, own_version)
    if facts.format is not None and facts.format < FORMAT_VERSION:
        found = f"the store is still in format {facts.format}, so new settings are refused"
        yield warning("versions", found, next_step(facts.to_upgrade))
    yield from _hosts(facts)
    yield _addresses(facts)
    yield _records(facts)


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _leader(facts: ClusterFacts) -> Finding:
    schedulers = {agent.name for agent in facts.agents if "scheduler" in agent.roles}
    if not facts.leader and not schedulers:
        fix = "start an agent whose `role` includes scheduler"
        return failed("leader", "no scheduler runs, so nothing is placed", fix)
    if not facts.leader:
        fix = f"an election takes moments; if it lasts, see {SEE_LOG} on {listed(schedulers)}"
        return failed("leader", "no scheduler leads, so nothing is placed", fix)
    if standbys := schedulers - {facts.leader}:
        return ok("leader", f"{facts.leader} leads; standing by: {listed(standbys)}")
    if not facts.store.startswith("ZooKeeper"):  # `up` has one by design
        return ok("leader", f"{facts.leader} leads")
    fix = "give one or two more agents the scheduler role"
    return warning("leader", f"{facts.leader} leads, and no scheduler stands by", fix)


def _versions(facts: ClusterFacts, own: str) -> Finding:
    names: dict[str, list[str]] = defaultdict(list)
    for agent in facts.agents:
        names[agent.version].append(agent.name)
    if names.keys() <= {own}:
        agents = "as is every agent" if names else "and no agent runs"
        return ok("versions", f"this command is {own}, {agents}")
    running = "; ".join(f"{version} on {listed(names[version])}" for version in sorted(names))
    if len(names) > 1:
        fix = f"finish the upgrade: install one version on every host, and run {RESTART} there"
        return warning("versions", f"the agents differ: {running}; this command is {own}", fix)
    fix = f"install the agents' version here or, if this is an upgrade, run {RESTART}"
    return warning("versions", f"this command is {own}, but the agents run {running}", fix)


def _hosts(facts: ClusterFacts) -> Iterator[Finding]:
    if not facts.hosts:
        fix = "start an agent whose `role` includes worker on each host"
        yield warning("hosts", "the cluster has no hosts, so instances would wait", fix)
        return
    ready = sum(host.state == "ready" for host in facts.hosts)
    closed = [host.name for host in facts.hosts if host.cordoned]
    if ready:
        cordons = f"; cordoned: {listed(closed)}" if closed else ""
        yield ok("hosts", f"{ready} of {len(facts.hosts)} ready{cordons}")
    elif closed:
        fix = "when its maintenance is over, run `serviced-sched uncordon HOST`"
        yield warning("hosts", f"no host takes new work; cordoned: {listed(closed)}", fix)
    working = any(host.state not in ("unreachable", "degraded") for host in facts.hosts)
    verdict = warning if working else failed  # a large cluster always has a host down
    in_service = [host for host in facts.hosts if not host.cordoned]
    if gone := [host.name for host in in_service if host.state == "unreachable"]:
        fix = "start the agent there, and run `serviced-sched doctor` there if it does not join"
        yield verdict("hosts", f"unreachable: {listed(gone)}", fix)
    if degraded := [host for host in in_service if host.state == "degraded"]:
        first = min(degraded, key=lambda host: host.name)
        yield verdict(
            "hosts",
            f"degraded: {listed(host.name for host in degraded)}",
            f"run `serviced-sched doctor` there; {first.name} says: "
            + "; ".join(first.faults.values()),
        )


def _addresses(facts: ClusterFacts) -> Finding:
    local = [agent for agent in facts.agents if is_loopback(agent.url)]
    # On one machine, no two agents can have the same port.
    one_machine = len({agent.url for agent in local}) == len(facts.agents)
    if local and not one_machine:
        return warning(
            "addresses",
            "agents on several machines advertise loopback, where no other can fetch their logs: "
            + listed(agent.name for agent in local),
            ADVERTISE,
        )
    if local:
        return ok("addresses", "all agents are on loopback, which will do for one machine")
    return ok("addresses", "no agent advertises loopback")


def _records(facts: ClusterFacts) -> Finding:
    if not facts.corrupt:
        return ok("records", "all are readable")
    first = min(facts.corrupt)
    return failed(
        "records",
        f"unreadable: {listed(facts.corrupt)} ({first}: {facts.corrupt[first]})",
        "if a newer version wrote them, upgrade; otherwise `status` gives the remedy for each",
    )
