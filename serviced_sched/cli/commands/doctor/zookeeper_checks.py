"""Is the ensemble fit to hold a cluster?"""

from collections.abc import Iterator, Sequence
from math import ceil

from serviced_sched.cli.commands.doctor.facts import StoreAnswer
from serviced_sched.cli.commands.doctor.findings import (
    Finding,
    failed,
    listed,
    ok,
    skipped,
    warning,
)
from serviced_sched.model.membership import FORMAT_VERSION
from serviced_sched.store.zookeeper.probe import Member

_LONGEST_GOOD_TICK = 1.0
_SEE_ITS_LOG = "see ZooKeeper's log; for a large cluster, raise --timeout"
_TROUBLES = {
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


def check_ensemble(members: Sequence[Member], session_timeout: float) -> Iterator[Finding]:
    serving = [member for member in members if member.state == "serving"]
    verdict = warning if serving else failed  # agents need only one
    for member in members:
        if member.state == "serving":
            yield ok("zookeeper", f"{member.server} serves ({member.detail}, {member.version})")
        elif member.denial:
            yield verdict("zookeeper", member.denial.problem, member.denial.fix)
        else:
            trouble, fix = _TROUBLES[member.state]
            yield verdict("zookeeper", f"{member.server} {trouble.format(member.detail)}", fix)
    if serving:
        yield _quorum(members, serving)
        yield _session(serving, session_timeout)
        yield _tick(serving)
    else:
        for check in ("quorum", "session", "tick"):
            yield skipped(check, "no ZooKeeper member serves")


def _quorum(members: Sequence[Member], serving: Sequence[Member]) -> Finding:
    modes = [member.detail for member in serving]
    if modes.count("leader") > 1 or ("standalone" in modes and len(modes) > 1):
        return failed(
            "quorum",
            f"{listed(m.server for m in serving)} are not one ensemble, so agents would split up",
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


def _session(serving: Sequence[Member], wanted: float) -> Finding:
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


def _tick(serving: Sequence[Member]) -> Finding:
    # Only `conf` tells the tick itself, and servers do not allow that command by default.
    tick = max(member.shortest_session for member in serving) / 2
    found = f"{tick:g} s, going by the shortest session that is granted"
    if tick <= _LONGEST_GOOD_TICK:
        return ok("tick", found)
    return warning(
        "tick",
        f"{found}; a failover can take that much longer",
        "set tickTime=500 and maxSessionTimeout=60000 in every zoo.cfg, scale initLimit and "
        "syncLimit to match, and restart the members one at a time",
    )


def check_store(store: StoreAnswer | None, root: str) -> Iterator[Finding]:
    if store is None:
        yield from (skipped(check, "no ZooKeeper member serves") for check in ("root", "format"))
    elif store.problem:
        yield failed("root", store.problem, store.fix or _SEE_ITS_LOG)
        yield skipped("format", "the store could not be read")
    else:
        yield _writable(store.unwritable, root)
        yield _format(store, root)


def _writable(unwritable: str | None, root: str) -> Finding:
    if unwritable:
        message = f"ZooKeeper does not let agents create znodes under {unwritable}"
        fix = (
            "set the cluster's passwords, choose another `root`, or have the znode's owner run "
            f"`setAcl {unwritable} world:anyone:cdrwa` until a scheduler with passwords has started"
        )
        return failed("root", message, fix)
    return ok("root", f"agents may write under {root}")


def _format(store: StoreAnswer, root: str) -> Finding:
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
