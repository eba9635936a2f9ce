"""The routes for hosts' maintenance, services' versions, jobs and settings."""

from pydantic import Field

from serviced_sched.api import jobs, maintenance, versions
from serviced_sched.api.access import ThisAgent
from serviced_sched.api.routing import Body, TheOperations, operator_router
from serviced_sched.api.views import Json
from serviced_sched.planning import configuring

router = operator_router()


class Rehearsable(Body):
    dry_run: bool = Field(False, description="Only say what it would do")


class DrainRequest(Rehearsable):
    ignore_soft: bool = Field(False, description="Waive the CPU ratio and required redundancy")


class RemoveHostRequest(Rehearsable):
    force: bool = Field(False, description="Give up its instances and its data")


class RescheduleRequest(Rehearsable):
    index: int = Field(ge=0)
    to: str = Field("", description="A host; by default its strategy's choice")


class RollbackRequest(Rehearsable):
    to: int | None = Field(None, description="A version; by default the last other one")


class SettingsRequest(Body):
    settings: dict[str, bool | int | str]


@router.post("/hosts/{host}/cordon")
def cordon(operations: TheOperations, host: str) -> Json:
    """Close a host to new work."""
    return maintenance.cordon(operations, host)


@router.post("/hosts/{host}/uncordon")
def uncordon(operations: TheOperations, host: str) -> Json:
    """Open a host again, and call off its drain."""
    return maintenance.uncordon(operations, host)


@router.post("/hosts/{host}/drain")
def drain(operations: TheOperations, host: str, body: DrainRequest) -> Json:
    """Cordon a host and move everything off it."""
    return maintenance.drain(operations, host, body.ignore_soft, body.dry_run)


@router.post("/hosts/{host}/remove")
def remove_host(operations: TheOperations, host: str, body: RemoveHostRequest) -> Json:
    """Forget a host whose agent has stopped."""
    return maintenance.remove_host(operations, host, body.force, body.dry_run)


@router.post("/services/{service}/reschedule")
def reschedule(operations: TheOperations, service: str, body: RescheduleRequest) -> Json:
    """Move one instance to another host."""
    return maintenance.reschedule(operations, service, body.index, body.to, body.dry_run)


@router.get("/services/{service}/history")
def history(agent: ThisAgent, service: str) -> list[Json]:
    """A service's latest versions, oldest first."""
    return versions.history_report(agent.mirror.fresh_snapshot(), service)


@router.post("/services/{service}/rollback")
def rollback(operations: TheOperations, service: str, body: RollbackRequest) -> Json:
    """Return a service to an earlier version, at its present count."""
    if not body.dry_run:
        return operations.rollback(service, body.to)
    snapshot, now = operations.now()
    return versions.rollback_report(snapshot, service, body.to, now)


@router.get("/jobs")
def list_jobs(agent: ThisAgent) -> list[Json]:
    """The open jobs and the latest that have ended, oldest first."""
    return jobs.jobs_report(agent.mirror.fresh_snapshot())


@router.get("/jobs/{job}")
def show_job(agent: ThisAgent, job: str) -> Json:
    """One job, with its moves and what blocks it."""
    return jobs.job_report(agent.mirror.fresh_snapshot(), job)


@router.post("/jobs/{job}/cancel")
def cancel_job(operations: TheOperations, job: str) -> Json:
    """Have a job begin nothing more. What it has done stays done."""
    return jobs.cancel(operations, job)


@router.get("/settings")
def settings(agent: ThisAgent) -> Json:
    """Every cluster setting."""
    return configuring.values(agent.mirror.fresh_snapshot().settings)


@router.post("/settings")
def configure(operations: TheOperations, body: SettingsRequest) -> Json:
    """Change cluster settings, all or none."""
    return operations.configure(body.settings)
