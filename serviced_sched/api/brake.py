"""The brake, and an operator's word on absent hosts."""

from collections.abc import Iterable

from msgspec.structs import replace

from serviced_sched.api.committing import Change
from serviced_sched.api.operations import Operations
from serviced_sched.api.previews import consequences
from serviced_sched.api.views import Json, brake_report
from serviced_sched.model.brake import Verdict, Verdicts
from serviced_sched.model.errors import Blocked, NotFound, did_you_mean
from serviced_sched.model.events import Event
from serviced_sched.model.host import Ruling
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.planning.maintenance import find_host
from serviced_sched.planning.redundancy.supposing import after_losing
from serviced_sched.store import layout


def release_report(snapshot: Snapshot, now: float, pool: str | None) -> Json:
    released = _releasable(snapshot, pool)
    hosts = [host for row in released for host in row["hosts"]]
    return {"released": released} | consequences(
        after_losing(snapshot, hosts, now, others=False) if hosts else snapshot, now
    )


def release(operations: Operations, pool: str | None = None, dry_run: bool = False) -> Json:
    """It covers the hosts that are away now, for as long as they stay away."""

    def decide(snapshot: Snapshot, now: float) -> Change:
        released = _releasable(snapshot, pool)
        hosts = [host for row in released for host in row["hosts"]]
        news = [Event(now, "brake", f"released: {row['reason']}") for row in released]
        records = [_verdicts(snapshot, hosts, "released")] if hosts else []
        deletions = [layout.RESTORED] * (snapshot.restored and pool is None)
        return Change({"released": released}, records, news, deletions)

    # Not previewed as well: it is asked for in a hurry, and may concern a whole zone.
    return release_report(*operations.now(), pool) if dry_run else operations.commit(decide)


def death_report(snapshot: Snapshot, name: str, now: float) -> Json:
    after = snapshot.fork()
    after.hosts[name] = replace(snapshot.hosts[_absent(snapshot, name)], ruling="dead")
    return {"host": name} | consequences(after, now)


def declare_dead(operations: Operations, name: str, dry_run: bool = False) -> Json:
    snapshot, now = operations.now()
    report = death_report(snapshot, name, now)

    def decide(snapshot: Snapshot, now: float) -> Change:
        verdicts = _verdicts(snapshot, [_absent(snapshot, name)], "dead")
        return Change(report, [verdicts], [Event(now, "dead", "by an operator's word", host=name)])

    return report if dry_run else operations.commit(decide)


def _releasable(snapshot: Snapshot, pool: str | None) -> list[Json]:
    pools = {host.pool for host in snapshot.hosts.values()}
    if pool is not None and pool not in pools:
        raise NotFound(f"no host is in a pool named {pool!r}{did_you_mean(pool, pools)}")
    return [row for row in brake_report(snapshot) if pool in (None, row["pool"])]


def _absent(snapshot: Snapshot, name: str) -> str:
    if find_host(snapshot, name).reachable:
        raise Blocked(f"{name} is not dead: its agent answers. To empty it, use `drain {name}`")
    return name


def _verdicts(snapshot: Snapshot, names: Iterable[str], ruling: Ruling) -> Verdicts:
    """With the earlier ones that still stand."""
    rulings = {host.name: host.ruling for host in snapshot.hosts.values() if host.ruling}
    return Verdicts(
        {
            name: Verdict(each, snapshot.pulse(name))
            for name, each in sorted((rulings | dict.fromkeys(names, ruling)).items())
        }
    )
