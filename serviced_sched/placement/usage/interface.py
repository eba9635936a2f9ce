"""The part of the ledger that the usage classes and host facts read."""

from collections.abc import Collection
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.table import HostTable, Vector
from serviced_sched.placement.usage.devices import DeviceUsage
from serviced_sched.placement.usage.named_resources import NamedResourceUsage


class AssignmentView(Protocol):
    """The hosts, the services, and which assignments are where. `Ledger` documents each method."""

    snapshot: Snapshot
    table: HostTable
    devices: DeviceUsage
    named_resources: NamedResourceUsage

    def service(self, key: str) -> Service: ...

    def assignments_on(self, host: str) -> tuple[Assignment, ...]: ...

    def unordered_assignments(self, service: str) -> Collection[Assignment]: ...

    def present_counts(self, service: str) -> Vector: ...

    def staying_counts(self, service: str) -> Vector: ...

    def siblings(self, service: Service) -> Vector: ...

    def load(self) -> NDArray[np.float64]: ...
