"""The `estimates` of a snapshot: what the leader has stored of services' measured use."""

from pydantic import Field

from serviced_sched.formats.native.entry import Entry
from serviced_sched.formats.native.values import Cpu, Name, Size
from serviced_sched.model import host
from serviced_sched.model.names import service_key


class EstimateEntry(Entry):
    """What one instance of a service was measured to use. Zero means not known."""

    app: Name = Field("", description="By default, the file's app.")
    service: Name
    cpu: Cpu = 0
    memory: Size = 0

    def key(self, file_app: str) -> str:
        return service_key(self.app or file_app, self.service)

    def to_size(self) -> host.Size:
        return host.Size(self.cpu, self.memory)
