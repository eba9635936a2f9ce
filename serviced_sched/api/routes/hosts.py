"""The routes for hosts, their maintenance, and the brake."""

from pydantic import Field

from serviced_sched.api.routing import (
    DryRunBody,
    QueuedBody,
    States,
    ThePaging,
    operator_router,
    serves,
)
from serviced_sched.operations import brake, hosts, moves
from serviced_sched.operations.listings.query import ListRequest, Selection

router = operator_router()


class DrainBody(DryRunBody, QueuedBody):
    ignore_soft: bool = Field(False, description="Waive the CPU ratio and required redundancy")


class RemoveHostBody(DryRunBody):
    force: bool = Field(False, description="Give up its instances and its data")


class ReleaseBody(DryRunBody):
    pool: str | None = Field(None, description="By default every pool, and a restored store")


@router.get("/hosts", name="hosts")
@serves(hosts.list_hosts)
def list_hosts(
    paging: ThePaging, state: States, host: str | None = None, pool: str | None = None
) -> ListRequest:
    """Hosts by name, with what is reserved on each."""
    return ListRequest(Selection(host=host, pool=pool, states=state), paging)


@router.post("/hosts/{host}/cordon")
@serves(hosts.cordon)
def cordon(host: str) -> hosts.HostRequest:
    """Close a host to new work."""
    return hosts.HostRequest(host)


@router.post("/hosts/{host}/uncordon")
@serves(hosts.uncordon)
def uncordon(host: str) -> hosts.HostRequest:
    """Open a host again, and cancel its drain."""
    return hosts.HostRequest(host)


@router.post("/hosts/{host}/drain")
@serves(moves.drain)
def drain(host: str, body: DrainBody) -> moves.DrainRequest:
    """Cordon a host and move everything off it."""
    return moves.DrainRequest(host, body.ignore_soft, dry_run=body.dry_run, job=body.job_options())


@router.post("/hosts/{host}/remove")
@serves(hosts.remove_host)
def remove_host(host: str, body: RemoveHostBody) -> hosts.RemoveHostRequest:
    """Forget a host whose agent has stopped."""
    return hosts.RemoveHostRequest(host, body.force, dry_run=body.dry_run)


@router.post("/hosts/{host}/dead")
@serves(hosts.declare_dead)
def declare_dead(host: str, body: DryRunBody) -> hosts.HostRequest:
    """Confirm that an unreachable host runs nothing, so that all its instances are replaced."""
    return hosts.HostRequest(host, dry_run=body.dry_run)


@router.get("/brake")
@serves(brake.list_brakes)
def brakes() -> None:
    """Each reason for which rescheduling is held."""


@router.post("/brake/release")
@serves(brake.release_brake)
def release_brake(body: ReleaseBody) -> brake.ReleaseBrakeRequest:
    """Let scheduling go on."""
    return brake.ReleaseBrakeRequest(body.pool, dry_run=body.dry_run)
