"""The routes for the data that the cluster knows."""

from pydantic import Field

from serviced_sched.api.routing import Body, DryRunBody, operator_router, serves
from serviced_sched.operations import volumes

router = operator_router()


class VolumesBody(Body):
    name: str = Field(description="NAME or APP.NAME, or a bind mount's path")
    app: str | None = None
    host: str | None = None
    index: int | None = Field(None, description="Of a volume that each instance has to itself")
    service: str | None = None

    def request(self, *, dry_run: bool = False) -> volumes.VolumesRequest:
        return volumes.VolumesRequest(
            self.name, self.app, self.host, self.index, self.service, dry_run=dry_run
        )


class RemoveVolumesBody(DryRunBody, VolumesBody):
    pass


@router.get("/volumes")
@serves(volumes.list_volumes)
def list_volumes() -> None:
    """Each volume, path and disk that holds data, with its host and its users."""


@router.post("/volumes/adopt")
@serves(volumes.adopt_volume)
def adopt_volume(body: VolumesBody) -> volumes.VolumesRequest:
    """Use data that another cluster created, or that was copied to `host` by hand."""
    return body.request()


@router.post("/volumes/remove")
@serves(volumes.remove_volume)
def remove_volume(body: RemoveVolumesBody) -> volumes.VolumesRequest:
    """Delete unused volumes with their data. The volumes leave the list once they are gone."""
    return body.request(dry_run=body.dry_run)
