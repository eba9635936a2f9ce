"""The routes for the cluster as a whole: its status, its events and its settings."""

from typing import Annotated

from fastapi import Query
from pydantic import Field

from serviced_sched.api.parameters import DryRunBody
from serviced_sched.api.routing import operator_router, serves
from serviced_sched.operations import cluster, settings

router = operator_router()


class SettingsBody(DryRunBody):
    settings: dict[str, bool | int | str]
    init: bool = Field(False, description="Refuse if other settings are stored already")


@router.get("/status")
@serves(cluster.status)
def status() -> None:
    """Returns the leader, the store, the live agents, and counts by state."""


@router.get("/snapshot")
@serves(cluster.export_snapshot)
def snapshot() -> None:
    """Returns the live state as a definition file."""


@router.get("/events")
@serves(cluster.list_events)
def events(
    after: Annotated[str, Query(pattern=r"^[0-9]{1,18}\.[0-9]{1,18}$")] = "0.0",
) -> cluster.EventsRequest:
    """Lists recent events, oldest first. Pass the `cursor` as `after` to get the later ones."""
    return cluster.EventsRequest(after)


@router.get("/settings", name="settings")
@serves(settings.list_settings)
def list_settings() -> None:
    """Lists every cluster setting."""


@router.post("/settings")
@serves(settings.configure)
def configure(body: SettingsBody) -> settings.SettingsRequest:
    """Changes cluster settings. Either all of the changes are stored, or none."""
    return settings.SettingsRequest(body.settings, body.init)
