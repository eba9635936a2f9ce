"""The question that placement answers, and its answer."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.service import Service
from serviced_sched.model.storage import DiskPlace

# "counted": the app's quota counts this slot already, so it cannot refuse it. "new": it does not.
# "any": the request is for no slot in particular, or the app has no quota.
QuotaSlot = Literal["any", "counted", "new"]

NO_DISKS: Mapping[str, DiskPlace] = MappingProxyType({})


class PlacementRequest(Struct, frozen=True, gc=False):
    """A request for a host for an instance. `Ledger.request` makes the one for a given slot."""

    service: Service
    disks: Mapping[str, DiskPlace] = NO_DISKS  # that the slot has already, by volume
    quota_slot: QuotaSlot = "any"
    # The rules answer for every host. Code that chooses a host considers only this one.
    only_host: str | None = None
    index: int = -1  # of the slot; -1 for no slot in particular
    # The slot's assignment whose place it takes, such as one on a lost host. Only a request that
    # replaces none adds to the pool, and so has to keep the pool's required redundancy.
    replaces: Assignment | None = None

    def on_host(self, host: str | None) -> "PlacementRequest":
        """Returns the same request for only this host, or with None for any host."""
        return self if host == self.only_host else replace(self, only_host=host)

    def without_disks(self) -> "PlacementRequest":
        """Returns the request of an instance that gives up its disks and starts with new ones."""
        return replace(self, disks=NO_DISKS)


class Placement(Struct, frozen=True, gc=False):
    """A host for a request. It becomes an assignment only when the planner commits it."""

    request: PlacementRequest
    host: str
    claims: tuple[str, ...] | None = None  # None lets the rules choose them
    why: str = ""
