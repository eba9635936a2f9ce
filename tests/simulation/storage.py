"""The data that really exists on a machine, and on the storage that all machines share."""

from dataclasses import dataclass
from posixpath import basename

from serviced_sched.model.storage import FoundVolume
from serviced_sched.runtime.common import missing_data
from tests.simulation.kinds import SHARE


@dataclass(eq=False)
class Data:
    """One volume or folder. One that is created again under the same name is different data."""

    name: str
    host: str  # empty on shared storage
    app: str = ""  # of a Docker volume
    exists: bool = True

    def __str__(self):
        return f"{self.name} on {self.host or 'shared storage'}"


class Storage:
    """One machine's storage, which refuses the same mounts as the Docker runtime.

    It remembers deleted data, and marks it as deleted.
    """

    def __init__(self, host, shared):
        self.has_share = True  # while it is unmounted, the share's path is an empty local folder
        self.local, self.shared = {}, shared  # by name
        self._host = host

    def mount(self, app, volume):
        name = name_of(volume)
        if volume.mount_point and not self.mount_point_of(volume.source):
            raise missing_data(name, f"{volume.mount_point} is not mounted")
        if data := self.find(volume):
            return data
        if volume.must_exist:
            raise missing_data(name)
        if self._is_shared(volume):
            self.shared[name] = data = Data(name, "")
        else:
            self.local[name] = data = Data(name, self._host, app if volume.type == "volume" else "")
        return data

    def find(self, volume):
        data = (self.shared if self._is_shared(volume) else self.local).get(name_of(volume))
        return data if data and data.exists else None

    def volumes(self):
        return [FoundVolume(d.name, d.app) for d in self.local.values() if d.exists and d.app]

    def mount_point_of(self, path):
        return SHARE if self.has_share and path.startswith(SHARE) else ""

    def _is_shared(self, volume):
        return bool(volume.driver_opts or self.mount_point_of(volume.source))


def name_of(volume):
    return basename(volume.source)
