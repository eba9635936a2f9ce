"""The routes for hosts, their maintenance, and the brake."""

from pydantic import Field

from serviced_sched.api.parameters import DryRunBody, MoveBody, PagingQuery, StatesQuery
from serviced_sched.api.routing import operator_router, serves
from serviced_sched.operations import brake, hosts, moves
from serviced_sched.operations.listings.query import ListRequest, Selection

router = operator_router()


class DrainBody(MoveBody):
    ignore_soft: bool = Field(False, description="Ignore the CPU ratio and required redundancy")


class RemoveHostBody(DryRunBody):
    force: bool = Field(False, description="Remove it even if it has instances or data")


class ReleaseBody(DryRunBody):
    pool: str | None = Field(None, description="By default every pool, and a restored store")


@router.get("/hosts", name="hosts")
@serves(hosts.list_hosts)
def list_hosts(
    paging: PagingQuery, state: StatesQuery, host: str | None = None, pool: str | None = None
) -> ListRequest:
    """Lists the hosts by name, with what is reserved on each."""
    return ListRequest(Selection(host=host, pool=pool, states=state), paging)


@router.post("/hosts/{host}/cordon")
@serves(hosts.cordon)
def cordon(host: str) -> hosts.HostRequest:
    """Stops placing new instances on a host."""
    return hosts.HostRequest(host)


@router.post("/hosts/{host}/uncordon")
@serves(hosts.uncordon)
def uncordon(host: str) -> hosts.HostRequest:
    """Allows new instances on a host again, and cancels its drain."""
    return hosts.HostRequest(host)


@router.post("/hosts/{host}/drain")
@serves(moves.drain)
def drain(host: str, body: DrainBody) -> moves.DrainRequest:
    """Cordons a host and moves everything off it."""
    return moves.DrainRequest(
        host, body.ignore_soft, body.move_data, body.bandwidth, job=body.job_options()
    )


@router.post("/hosts/{host}/remove")
@serves(hosts.remove_host)
def remove_host(host: str, body: RemoveHostBody) -> hosts.RemoveHostRequest:
    """Removes a host whose agent has stopped."""
    return hosts.RemoveHostRequest(host, body.force)


@router.post("/hosts/{host}/dead")
@serves(hosts.declare_dead)
def declare_dead(host: str) -> hosts.HostRequest:
    """Confirms that an unreachable host runs nothing, so that all its instances are replaced."""
    return hosts.HostRequest(host)


@router.get("/brake")
@serves(brake.list_brakes)
def brakes() -> None:
    """Lists each reason why rescheduling is on hold."""


@router.post("/brake/release")
@serves(brake.release_brake)
def release_brake(body: ReleaseBody) -> brake.ReleaseBrakeRequest:
    """Releases the brake, so that scheduling continues."""
    return brake.ReleaseBrakeRequest(body.pool)
