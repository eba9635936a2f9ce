"""The routes for hosts' maintenance and services' versions."""

from pydantic import Field

from serviced_sched.api.auth import ThisAgent, allow
from serviced_sched.api.routing import Body, Queued, TheOperations, TheService, operator_router
from serviced_sched.model.secret import missing_secret_warnings
from serviced_sched.model.service import Service
from serviced_sched.operations import edits, hosts, permissions, plan
from serviced_sched.operations.listings.views import Json, brake_report
from serviced_sched.operations.plan import edits_report

router = operator_router()


class Rehearsable(Body):
    dry_run: bool = Field(False, description="Only say what it would do")


class DrainRequest(Rehearsable, Queued):
    ignore_soft: bool = Field(False, description="Waive the CPU ratio and required redundancy")


class RemoveHostRequest(Rehearsable):
    force: bool = Field(False, description="Give up its instances and its data")


class ReleaseRequest(Rehearsable):
    pool: str | None = Field(None, description="By default every pool, and a restored store")


class RescheduleRequest(Rehearsable, Queued):
    index: int = Field(ge=0)
    to: str = Field("", description="A host; by default its strategy's choice")


class RollbackRequest(Rehearsable, Queued):
    to: int | None = Field(None, description="A version; by default the last other one")


@router.post("/hosts/{host}/cordon")
@allow("operator")
def cordon(operations: TheOperations, host: str) -> Json:
    """Close a host to new work."""
    return hosts.cordon(operations, host)


@router.post("/hosts/{host}/uncordon")
@allow("operator")
def uncordon(operations: TheOperations, host: str) -> Json:
    """Open a host again, and call off its drain."""
    return hosts.uncordon(operations, host)


@router.post("/hosts/{host}/drain")
@allow("operator", dry_runs=True)
def drain(operations: TheOperations, host: str, body: DrainRequest) -> Json:
    """Cordon a host and move everything off it."""
    return hosts.drain(body.through(operations), host, body.ignore_soft, body.dry_run)


@router.post("/hosts/{host}/remove")
@allow("admin", dry_runs=True)
def remove_host(operations: TheOperations, host: str, body: RemoveHostRequest) -> Json:
    """Forget a host whose agent has stopped."""
    return hosts.remove_host(operations, host, body.force, body.dry_run)


@router.post("/hosts/{host}/dead")
@allow("operator", dry_runs=True)
def declare_dead(operations: TheOperations, host: str, body: Rehearsable) -> Json:
    """Vouch that an unreachable host runs nothing, so that all its instances are replaced."""
    return hosts.declare_dead(operations, host, body.dry_run)


@router.get("/brake")
@allow("viewer", per_app=True)
def brakes(agent: ThisAgent) -> list[Json]:
    """Each reason for which rescheduling is held."""
    return brake_report(agent.cache.fresh_snapshot())


@router.post("/brake/release")
@allow("operator", dry_runs=True)
def release_brake(operations: TheOperations, body: ReleaseRequest) -> Json:
    """Let scheduling go on."""
    return hosts.release(operations, body.pool, body.dry_run)


@router.post("/services/{service}/reschedule")
@allow("operator", per_app=True, dry_runs=True)
def reschedule(operations: TheOperations, service: TheService, body: RescheduleRequest) -> Json:
    """Move one instance to another host."""
    return hosts.reschedule(body.through(operations), service, body.index, body.to, body.dry_run)


@router.get("/services/{service}/history")
@allow("viewer", per_app=True)
def history(agent: ThisAgent, service: TheService) -> list[Json]:
    """A service's latest versions, oldest first."""
    return plan.history_report(agent.cache.fresh_snapshot(), service)


@router.post("/services/{service}/rollback")
@allow("operator", per_app=True, dry_runs=True)
def rollback(
    agent: ThisAgent, operations: TheOperations, service: TheService, body: RollbackRequest
) -> Json:
    """Return a service to an earlier version, at its present count."""
    if not body.dry_run:
        return body.through(operations).rollback(service, body.to)
    snapshot, now = operations.now()
    edit = edits.rollback(snapshot, edits.find_service(snapshot, service), body.to, now)
    report = edits_report(snapshot, [edit], now)
    refusals = permissions.foreseen(operations.token, snapshot, [edit])
    assert isinstance(edit.after, Service)
    missing = missing_secret_warnings([edit.after], agent.cache.secrets)
    return report | {"warnings": refusals + report["warnings"] + missing}
