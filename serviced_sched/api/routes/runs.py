"""The routes for batch, scheduled and one-off runs."""

from typing import Annotated

from fastapi import Query
from pydantic import Field

from serviced_sched.api.parameters import DryRunBody, PagingQuery
from serviced_sched.api.routing import operator_router, serves
from serviced_sched.operations import runs
from serviced_sched.operations.listings.query import ListRequest, Selection
from serviced_sched.planning.runs.derive import Overrides

router = operator_router()

_Names = Annotated[list[str] | None, Query()]


class OneOffBody(DryRunBody):
    command: list[str] | None = Field(None, description="By default the service's")
    entrypoint: list[str] | None = Field(None, description="It also discards the service's command")
    environment: dict[str, str] = Field({}, description="Added to the service's")
    user: str = ""
    working_dir: str = ""
    stdin: bool = Field(False, description="Keep standard input open")
    tty: bool = Field(False, description="Give it a terminal")
    no_deps: bool = Field(False, description="Do not wait for the service's dependencies")
    detach: bool = Field(False, description="Let it go on without being renewed")


@router.get("/runs")
@serves(runs.list_runs)
def list_runs(
    paging: PagingQuery, service: _Names = None, app: str | None = None, state: _Names = None
) -> ListRequest:
    """Lists the runs that are open or are kept as history, newest first."""
    return ListRequest(Selection(service or (), app, states=state or ()), paging)


@router.get("/runs/{run}")
@serves(runs.show_run)
def show_run(run: str) -> runs.RunRequest:
    """Shows a run with the latest attempts of its tasks. Its id is APP.SERVICE.run-N."""
    return runs.RunRequest(run)


@router.post("/services/{service}/runs")
@serves(runs.start_run)
def start_run(service: str) -> runs.StartRunRequest:
    """Starts a run of a batch or scheduled service now."""
    return runs.StartRunRequest(service)


@router.post("/services/{service}/one-off")
@serves(runs.start_one_off)
def start_one_off(service: str, body: OneOffBody) -> runs.OneOffRequest:
    """Starts one container with the service's settings. Renew it each minute, or detach it."""
    overrides = Overrides(**body.model_dump(exclude={"dry_run", "detach"}))
    return runs.OneOffRequest(service, overrides, body.detach)


@router.post("/runs/{run}/renew")
@serves(runs.renew_run)
def renew_run(run: str) -> runs.ChangeRunRequest:
    """Keeps a one-off run, and its container after it has exited, for another minute."""
    return runs.ChangeRunRequest(run)


@router.post("/runs/{run}/cancel")
@serves(runs.cancel_run)
def cancel_run(run: str) -> runs.ChangeRunRequest:
    """Ends a run and removes its containers. A run that has ended keeps its result."""
    return runs.ChangeRunRequest(run)
