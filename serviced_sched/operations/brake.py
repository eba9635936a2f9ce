"""The operations that show and release the brake.

The brake stops rescheduling when many hosts vanish at once, or when the store has been restored.
"""

from serviced_sched.analysis.after_loss import snapshot_after_loss
from serviced_sched.model import api
from serviced_sched.model.errors import NotFound, did_you_mean
from serviced_sched.model.events import Event
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import VolumeRequest
from serviced_sched.operations.hosts import make_rulings
from serviced_sched.operations.listings.rows import brake_report
from serviced_sched.operations.operation import Change, ClusterView, CommandRequest, command, query
from serviced_sched.operations.plan import predict_consequences
from serviced_sched.store import layout


class ReleaseBrakeRequest(CommandRequest, frozen=True):
    pool: str | None = None  # None releases every pool, and the brake of a restored store


@query("viewer", per_app=True)
def list_brakes(cluster: ClusterView, _request: None) -> list[api.BrakeRow]:
    return brake_report(cluster.snapshot)


@command("operator", viewer_dry_run=True)
def release_brake(cluster: ClusterView, request: ReleaseBrakeRequest) -> Change[api.BrakeRelease]:
    """Releases the brake for the hosts that are unreachable now, until they come back."""
    snapshot, now = cluster.snapshot, cluster.now
    released = _find_brakes_to_release(snapshot, request.pool)
    hosts = [host for row in released for host in row["hosts"]]
    answer: api.BrakeRelease = {"released": released}
    # Only a dry run is previewed. A real release is urgent, and may concern a whole zone.
    if request.dry_run:
        after = snapshot_after_loss(snapshot, hosts, now, others=False) if hosts else snapshot
        outcome = predict_consequences(after, now)
        answer["actions"], answer["pending"] = outcome["actions"], outcome["pending"]
    events = [Event(now, "brake", f"released: {row['reason']}") for row in released]
    rulings = [make_rulings(snapshot, hosts, "released")] if hosts else []
    if not snapshot.restored or request.pool is not None:
        return Change(answer, rulings, events)
    return Change(answer, [*rulings, *_recheck_moves(snapshot, now)], events, [layout.RESTORED])


def _recheck_moves(snapshot: Snapshot, now: float) -> list[VolumeRequest]:
    """Tells the leader which moves of data may have gone further than the store knows."""
    moving = tuple(
        (host, record.id)
        for host, document in sorted(snapshot.host_assignments.items())
        for record in document.volumes
        if record.transfer and record.transfer.stage == "final"
    )
    return [VolumeRequest("recheck", moving, now)] if moving else []


def _find_brakes_to_release(snapshot: Snapshot, pool: str | None) -> list[api.BrakeRow]:
    pools = {host.pool for host in snapshot.hosts.values()}
    if pool is not None and pool not in pools:
        raise NotFound(f"no host is in a pool named {pool!r}{did_you_mean(pool, pools)}")
    return [row for row in brake_report(snapshot) if pool in (None, row["pool"])]
