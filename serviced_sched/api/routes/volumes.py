"""The routes for volumes, disks and host paths that hold data."""

from pydantic import Field

from serviced_sched.api.parameters import DryRunBody
from serviced_sched.api.routing import operator_router, serves
from serviced_sched.operations import volumes

router = operator_router()


class VolumesBody(DryRunBody):
    name: str = Field(description="NAME or APP.NAME, or a bind mount's path")
    app: str | None = None
    host: str | None = None
    index: int | None = Field(None, description="The instance, for a per-instance volume")
    service: str | None = None
    old: bool = Field(False, description="Only the old and incomplete copies that moves have left")
    location: str | None = Field(None, description="Its name on its host, such as pgdata.1")

    def request(self) -> volumes.VolumesRequest:
        selection = self.name, self.app, self.host, self.index, self.service
        return volumes.VolumesRequest(*selection, self.old, self.location)


@router.get("/volumes")
@serves(volumes.list_volumes)
def list_volumes() -> None:
    """Lists each volume, path and disk that holds data, with its host and its users."""


@router.post("/volumes/adopt")
@serves(volumes.adopt_volume)
def adopt_volume(body: VolumesBody) -> volumes.VolumesRequest:
    """Adopts data that another cluster created, or that was copied to `host` by hand."""
    return body.request()


@router.post("/volumes/remove")
@serves(volumes.remove_volume)
def remove_volume(body: VolumesBody) -> volumes.VolumesRequest:
    """Deletes unused volumes with their data. They stay in the list until the deletion is done."""
    return body.request()
