"""The routes for the data that the cluster knows."""

from pydantic import Field

from serviced_sched.api.auth import allow
from serviced_sched.api.routing import Body, TheOperations, operator_router
from serviced_sched.operations import volumes
from serviced_sched.operations.listings.views import Json
from serviced_sched.operations.permissions import check_app

router = operator_router()


class VolumeSelection(Body):
    name: str = Field(description="NAME or APP.NAME, or a bind mount's path")
    app: str | None = None
    host: str | None = None
    index: int | None = Field(None, description="Of a volume that each instance has to itself")
    service: str | None = None

    def wanted(self) -> volumes.Wanted:
        return volumes.Wanted(self.name, self.app, self.host, self.index, self.service)


class VolumeRemoval(VolumeSelection):
    dry_run: bool = False


@router.get("/volumes")
@allow("viewer", per_app=True)
def list_volumes(operations: TheOperations) -> list[Json]:
    """Each volume, path and disk that holds data, with its host and its users."""
    return volumes.volumes_report(operations.now()[0])


@router.post("/volumes/adopt")
@allow("admin")
def adopt_volume(operations: TheOperations, body: VolumeSelection) -> Json:
    """Use data that another cluster created, or that was copied to `host` by hand."""
    return volumes.adopt(operations, body.wanted())


@router.post("/volumes/remove")
@allow("operator", per_app=True)
def remove_volume(operations: TheOperations, body: VolumeRemoval) -> Json:
    """Delete unused volumes with their data. The volumes leave the list once they are gone."""
    if body.app is not None:
        check_app(operations.token, body.app)
    return volumes.remove(operations, body.wanted(), dry_run=body.dry_run)
