"""Checks that ZooKeeper can hold a cluster, and that the cluster can schedule and run services."""

import ipaddress
from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import ceil
from urllib.parse import urlsplit

from serviced_sched.agent.ensemble.folder import LocalMember
from serviced_sched.cli.doctor.findings import (
    RESTART,
    SEE_LOG,
    Finding,
    failed,
    format_names,
    ok,
    skipped,
    warning,
)
from serviced_sched.cli.doctor.probes import ClusterFacts, MemberFacts, StoreAnswer
from serviced_sched.model.cluster import FORMAT_VERSION
from serviced_sched.model.ensemble import spare_voters
from serviced_sched.model.pressure import describe_pressure
from serviced_sched.model.units import counted
from serviced_sched.model.upgrade import describe_next_step
from serviced_sched.store.zookeeper.diagnostics import EnsembleMember

_MAX_GOOD_TICK = 1.0
_SEE_ITS_LOG = "see ZooKeeper's log; for a large cluster, raise --timeout"
_MEMBER_PROBLEMS = {
    "silent": (
        "does not answer ({})",
        "start ZooKeeper there, and check the name, the client port and any firewall",
    ),
    "no quorum": (
        "runs, but is not part of a quorum",
        "start a majority of the members, and check their server.N lines, their myid files, "
        "and that they reach each other's peer and election ports",
    ),
    "hangs up": (
        "hangs up without an answer",
        "raise maxClientCnxns in its zoo.cfg, and check that this is its client port",
    ),
    "stranger": (
        "does not answer `srvr` as ZooKeeper does",
        "name ZooKeeper's client port, usually 2181, and keep srvr in 4lw.commands.whitelist",
    ),
}


CLUSTER_CHECKS = ("leader", "versions", "hosts", "addresses", "records")
ADVERTISE = "set `listen` to an address that other hosts reach, and `advertise` if they use another"


def check_ensemble(members: Sequence[EnsembleMember], session_timeout: float) -> Iterator[Finding]:
    serving = [member for member in members if member.state == "serving"]
    severity = warning if serving else failed  # Agents need only one member.
    for member in members:
        if member.state == "serving":
            yield ok("zookeeper", f"{member.server} serves ({member.detail}, {member.version})")
        elif member.denial:
            yield severity("zookeeper", member.denial.problem, member.denial.fix)
        else:
            problem, fix = _MEMBER_PROBLEMS[member.state]
            yield severity("zookeeper", f"{member.server} {problem.format(member.detail)}", fix)
    if serving:
        yield _check_quorum(members, serving)
        yield _check_session_timeout(serving, session_timeout)
        yield _check_tick(serving)
    else:
        for check in ("quorum", "session", "tick"):
            yield skipped(check, "no ZooKeeper member serves")


def check_managed_members(
    local: LocalMember, probed: Sequence[EnsembleMember], session_timeout: float
) -> Iterator[Finding]:
    """The user configures nothing in a managed ZooKeeper, so its fixes are other ones."""
    by_server = {each.server: each for each in probed}
    serving = [each for each in probed if each.state == "serving"]
    facts = []
    for member in local.ensemble.members:
        found, where = by_server[member.server], f"{member.host} at {member.server}"
        facts.append(
            MemberFacts(member.host, member.id in local.ensemble.voters, found.state == "serving")
        )
        if found.state == "serving":
            yield ok("zookeeper", f"{where} serves ({found.detail}, {found.version})")
            continue
        if found.denial:
            problem = f"{where}: {found.denial.problem}"
        else:
            problem = f"{where} {_MEMBER_PROBLEMS[found.state][0].format(found.detail)}"
        fix = (
            f"start the agent on {member.host}, run `serviced-sched doctor` there, and allow TCP "
            f"ports {member.port} to {member.ports[-1]} between the schedulers"
        )
        yield (warning if serving else failed)("zookeeper", problem, fix)
    if not serving:
        yield failed(
            "quorum",
            "ZooKeeper has no quorum, so nothing is scheduled; containers keep running",
            "start the schedulers that are down. If most of them are gone for good, run "
            "`serviced-sched recover` on one that is left",
        )
        return
    yield check_failures_survived(facts)
    found_session = _check_session_timeout(serving, session_timeout)
    yield found_session._replace(fix=found_session.fix and "change `session-timeout` to match")


def check_failures_survived(members: Sequence[MemberFacts]) -> Finding:
    voters = [each.host for each in members if each.votes]
    up = frozenset(each.host for each in members if each.votes and each.up)
    found = f"{len(up)} of {counted(len(voters), 'voter')} up"
    if (spare := spare_voters(voters, up)) > 0:
        return ok("quorum", f"ZooKeeper survives {counted(spare, 'failure')}: {found}")
    if down := [each.host for each in members if not each.up]:
        fix = f"start {format_names(down)}; replace a scheduler that is gone, and `remove-host` it"
    else:
        fix = "have three schedulers; `serviced-sched join-token --role scheduler` admits them"
    return warning("quorum", f"ZooKeeper survives no failure: {found}", fix)


def check_store(store: StoreAnswer | None, root: str) -> Iterator[Finding]:
    if store is None:
        yield from (skipped(check, "no ZooKeeper member serves") for check in ("root", "format"))
    elif store.problem:
        yield failed("root", store.problem, store.fix or _SEE_ITS_LOG)
        yield skipped("format", "the store could not be read")
    else:
        yield _check_writable(store.unwritable, root)
        yield _check_format(store, root)


def check_cluster(facts: ClusterFacts, own_version: str) -> Iterator[Finding]:
    yield _check_leader(facts)
    yield _check_versions(facts, own_version)
    if facts.format is not None and facts.format < FORMAT_VERSION:
        found = f"the store is still in format {facts.format}, so new settings are refused"
        yield warning("versions", found, describe_next_step(facts.to_upgrade))
    yield from _check_hosts(facts)
    yield _check_addresses(facts)
    yield _check_records(facts)


def is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _check_quorum(members: Sequence[EnsembleMember], serving: Sequence[EnsembleMember]) -> Finding:
    modes = [member.detail for member in serving]
    if modes.count("leader") > 1 or ("standalone" in modes and len(modes) > 1):
        return failed(
            "quorum",
            f"{format_names(member.server for member in serving)} are not one ensemble, "
            "so agents would split up",
            "give every member the same server.N lines in zoo.cfg, or list only one ensemble",
        )
    if modes == ["standalone"]:
        return warning(
            "quorum",
            "ZooKeeper is a single server, and nothing is scheduled while it is down",
            "for production, run three members and list them all in `zookeeper`",
        )
    if len(members) == 1:
        return warning(
            "quorum",
            "the ensemble has a quorum, but only one of its addresses is listed",
            "list every member in `zookeeper`, unless this name leads to them all",
        )
    # A member of an ensemble serves only while it is part of a quorum.
    return ok("quorum", f"{len(serving)} of {len(members)} members serve")


def _check_session_timeout(serving: Sequence[EnsembleMember], wanted: float) -> Finding:
    furthest = max(serving, key=lambda member: abs(member.granted_session - wanted))
    granted = furthest.granted_session
    if round(granted * 1000) == round(wanted * 1000):
        return ok("session", f"the timeout of {wanted:g} s is granted")
    bound = "maxSessionTimeout" if granted < wanted else "minSessionTimeout"
    return warning(
        "session",
        f"{furthest.server} clamps the timeout of {wanted:g} s to {granted:g} s",
        f"set {bound}={ceil(wanted * 1000)} in every zoo.cfg, or `session-timeout: {granted:g}`",
    )


def _check_tick(serving: Sequence[EnsembleMember]) -> Finding:
    # Only the `conf` command reports the tick, and servers do not allow it by default.
    tick = max(member.shortest_session for member in serving) / 2
    found = f"{tick:g} s, estimated from the shortest session that is granted"
    if tick <= _MAX_GOOD_TICK:
        return ok("tick", found)
    return warning(
        "tick",
        f"{found}; a failover can take that much longer",
        "set tickTime=500 and maxSessionTimeout=60000 in every zoo.cfg, scale initLimit and "
        "syncLimit to match, and restart the members one at a time",
    )


def _check_writable(unwritable: str | None, root: str) -> Finding:
    if unwritable:
        message = f"ZooKeeper does not let agents create znodes under {unwritable}"
        fix = (
            "set the cluster's passwords, choose another `root`, or have the znode's owner run "
            f"`setAcl {unwritable} world:anyone:cdrwa` until a scheduler with passwords has started"
        )
        return failed("root", message, fix)
    return ok("root", f"agents may write under {root}")


def _check_format(store: StoreAnswer, root: str) -> Finding:
    if not store.facts:
        return warning(
            "format",
            f"there is no cluster under {root} yet",
            "the first agent makes one; if there should be one, check `zookeeper` and `root`",
        )
    if not store.cluster:
        return skipped("format", "the cluster's record is unreadable")
    found = f"cluster {store.cluster.id} is in format {store.cluster.format}"
    if store.cluster.format > FORMAT_VERSION:
        message = f"{found}, and this version knows only up to {FORMAT_VERSION}"
        return failed("format", message, "upgrade serviced-sched on this host")
    return ok("format", found)


def _check_leader(facts: ClusterFacts) -> Finding:
    schedulers = {agent.name for agent in facts.agents if "scheduler" in agent.roles}
    if not facts.leader and not schedulers:
        fix = "start an agent whose `role` includes scheduler"
        return failed("leader", "no scheduler runs, so nothing is placed", fix)
    if not facts.leader:
        fix = f"an election takes moments; if it lasts, see {SEE_LOG} on {format_names(schedulers)}"
        return failed("leader", "no scheduler leads, so nothing is placed", fix)
    if standbys := schedulers - {facts.leader}:
        return ok("leader", f"{facts.leader} leads; standing by: {format_names(standbys)}")
    if not facts.store.startswith("ZooKeeper"):  # `up` always has a single scheduler.
        return ok("leader", f"{facts.leader} leads")
    fix = "add two schedulers: `join` with `join-token --role scheduler`, or give agents that role"
    return warning("leader", f"{facts.leader} leads, and no scheduler stands by", fix)


def _check_versions(facts: ClusterFacts, own_version: str) -> Finding:
    names: dict[str, list[str]] = defaultdict(list)
    for agent in facts.agents:
        names[agent.version].append(agent.name)
    if names.keys() <= {own_version}:
        agents = "as is every agent" if names else "and no agent runs"
        return ok("versions", f"this command is {own_version}, {agents}")
    running = "; ".join(f"{version} on {format_names(names[version])}" for version in sorted(names))
    if len(names) > 1:
        fix = f"finish the upgrade: install one version on every host, and run {RESTART} there"
        return warning(
            "versions", f"the agents differ: {running}; this command is {own_version}", fix
        )
    fix = f"install the agents' version here or, if this is an upgrade, run {RESTART}"
    return warning("versions", f"this command is {own_version}, but the agents run {running}", fix)


def _check_hosts(facts: ClusterFacts) -> Iterator[Finding]:
    if not facts.hosts:
        fix = "start an agent whose `role` includes worker on each host"
        yield warning("hosts", "the cluster has no hosts, so instances would wait", fix)
        return
    ready = sum(host.state == "ready" for host in facts.hosts)
    cordoned_names = [host.name for host in facts.hosts if host.cordoned]
    if ready:
        cordons = f"; cordoned: {format_names(cordoned_names)}" if cordoned_names else ""
        yield ok("hosts", f"{ready} of {len(facts.hosts)} ready{cordons}")
    elif cordoned_names:
        fix = "when its maintenance is over, run `serviced-sched uncordon HOST`"
        yield warning(
            "hosts", f"no host takes new work; cordoned: {format_names(cordoned_names)}", fix
        )
    working = any(host.state not in ("unreachable", "degraded") for host in facts.hosts)
    severity = warning if working else failed  # A large cluster always has some host down.
    in_service = [host for host in facts.hosts if not host.cordoned]
    if unreachable := [host.name for host in in_service if host.state == "unreachable"]:
        fix = "start the agent there, and run `serviced-sched doctor` there if it does not join"
        yield severity("hosts", f"unreachable: {format_names(unreachable)}", fix)
    if degraded := [host for host in in_service if host.state == "degraded"]:
        first = min(degraded, key=lambda host: host.name)
        yield severity(
            "hosts",
            f"degraded: {format_names(host.name for host in degraded)}",
            f"run `serviced-sched doctor` there; {first.name} says: "
            + "; ".join(first.faults.values()),
        )
    if short := [host for host in in_service if host.pressure]:
        first = min(short, key=lambda host: host.name)
        yield warning(
            "hosts",
            f"no new work goes to {format_names(host.name for host in short)}",
            f"free some there; {first.name} is {describe_pressure(first.pressure)}",
        )


def _check_addresses(facts: ClusterFacts) -> Finding:
    local = [agent for agent in facts.agents if is_loopback(agent.url)]
    # On one machine, no two agents can have the same port.
    one_machine = len({agent.url for agent in local}) == len(facts.agents)
    if local and not one_machine:
        return warning(
            "addresses",
            "agents on several machines advertise loopback, where no other can fetch their logs: "
            + format_names(agent.name for agent in local),
            ADVERTISE,
        )
    if local:
        return ok("addresses", "all agents are on loopback, which is enough for one machine")
    return ok("addresses", "no agent advertises loopback")


def _check_records(facts: ClusterFacts) -> Finding:
    if not facts.corrupt:
        return ok("records", "all are readable")
    first = min(facts.corrupt)
    return failed(
        "records",
        f"unreadable: {format_names(facts.corrupt)} ({first}: {facts.corrupt[first]})",
        "if a newer version wrote them, upgrade; otherwise `status` gives the remedy for each",
    )
