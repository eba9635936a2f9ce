"""The data that really exists on a machine, and on the storage that all machines share."""

from dataclasses import dataclass, field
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
    rows: frozenset = frozenset()  # its contents; each write adds a row
    synced: frozenset = frozenset()  # the rows that a power cut would leave
    is_unfinished: bool = False  # a move has created it, and has not made it the data yet
    # The same for the data and all its copies. A copy joins it when it receives its first bytes.
    family: "Family" = field(init=False)

    def __post_init__(self):
        self.family = Family(self)

    def __str__(self):
        return f"{self.name} on {self.host or 'shared storage'}"


@dataclass(eq=False)
class Family:
    """A volume as its users see it, wherever it has moved to."""

    current: Data  # the authoritative location
    acknowledged: frozenset = frozenset()  # the rows that its users have written
    previous: Data | None = None  # the location before the last switch


class Storage:
    """One machine's storage, which refuses the same mounts as the Docker runtime.

    It remembers deleted data, and marks it as deleted.
    """

    def __init__(self, host, shared):
        self.has_share = True  # while it is unmounted, the share's path is an empty local folder
        self.is_full = False  # copies fail, though the containers' few writes still fit
        self.local, self.shared = {}, shared  # by name
        self.locks = {}  # by name
        self._host = host

    def mount(self, app, volume):
        name = name_of(volume)
        if volume.mount_point and not self.mount_point_of(volume.source):
            raise missing_data(name, f"{volume.mount_point} is not mounted")
        if data := self.find(volume):
            return data
        if volume.must_exist:
            raise missing_data(name)
        return self.create(app, volume)

    def create(self, app, volume):
        name = name_of(volume)
        if self._is_shared(volume):
            self.shared[name] = data = Data(name, "")
        else:
            self.local[name] = data = Data(name, self._host, app if volume.type == "volume" else "")
        return data

    def find(self, volume):
        data = (self.shared if self._is_shared(volume) else self.local).get(name_of(volume))
        return data if data and data.exists else None

    def find_record(self, record):
        """Returns the local data that a record names, if it exists."""
        data = self.local.get(basename(record.place[2]))
        return data if data and data.exists else None

    def lose_power(self):
        for data in self.local.values():
            data.rows = data.synced

    def volumes(self):
        return [
            FoundVolume(d.name, d.app, lock=self.locks.get(d.name, 0))
            for d in self.local.values()
            if d.exists and d.app
        ]

    def mount_point_of(self, path):
        return SHARE if self.has_share and path.startswith(SHARE) else ""

    def _is_shared(self, volume):
        return bool(volume.driver_opts or self.mount_point_of(volume.source))


def name_of(volume):
    return basename(volume.source)
