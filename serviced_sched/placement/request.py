"""A request for a host for one instance, and the placement that answers it."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.service import Service
from serviced_sched.model.storage import DiskPlace

# Says whether the app's quota counts the slot already. The quota cannot refuse a "counted" slot,
# but it can refuse a "new" one. "any" means that the request is for no particular slot, or that the
# app has no quota.
QuotaSlot = Literal["any", "counted", "new"]

NO_DISKS: Mapping[str, DiskPlace] = MappingProxyType({})


class PlacementRequest(Struct, frozen=True, gc=False):
    """A request for a host for an instance. `Ledger.request` makes the one for a given slot."""

    service: Service
    disks: Mapping[str, DiskPlace] = NO_DISKS  # the slot's existing disks, by volume
    quota_slot: QuotaSlot = "any"
    # The rules answer for every host. Code that chooses a host considers only this one.
    only_host: str | None = None
    index: int = -1  # the slot's index, or -1 for no particular slot
    # The assignment that the new one replaces, such as one on a lost host. Only a request that
    # replaces nothing adds to the pool, so only it must keep the pool's required redundancy.
    replaces: Assignment | None = None
    # Set if the instance brings data with it: the bytes of that data, apart from its disks.
    brings: int | None = None

    def on_host(self, host: str | None) -> "PlacementRequest":
        """Returns the same request for only this host, or with None for any host."""
        return self if host == self.only_host else replace(self, only_host=host)

    def without_disks(self) -> "PlacementRequest":
        """Returns the request for an instance that leaves its disks and starts with new ones."""
        return replace(self, disks=NO_DISKS)


class Placement(Struct, frozen=True, gc=False):
    """A host for a request. It becomes an assignment only when the planner commits it."""

    request: PlacementRequest
    host: str
    claims: tuple[str, ...] | None = None  # None lets the rules choose them
    why: str = ""
