"""When a host is short of memory or disk, and how much it must have free."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from serviced_sched.model.units import format_size

# The keys of `Host.pressure`.
Resource = Literal["memory", "disk"]
SupplyKind = Literal["memory", "space", "inodes"]

_G = 1024**3


class Supply(NamedTuple):
    """One limit that a host's instances can run into, and how much of it is left."""

    kind: SupplyKind
    where: str  # completes "90M of 1G was free ...", as in "at /var/lib/docker"
    free: int  # It is negative if more is in use than the host was declared to have.
    total: int

    @property
    def resource(self) -> Resource:
        return "memory" if self.kind == "memory" else "disk"

    def describe(self) -> str:
        if self.kind == "inodes":
            return f"{self.free:,} of {self.total:,} inodes were free {self.where}"
        return (
            f"{format_size(max(self.free, 0))} of {format_size(self.total)} was free {self.where}"
        )


class Thresholds(NamedTuple):
    """What a host must have free. None selects the default, and 0 turns the check off."""

    memory: int | None = None
    disk: int | None = None

    def minimum(self, supply: Supply) -> int:
        """Returns the amount below which the host is short.

        A share alone would close a large host that has plenty left, and a fixed amount alone would
        close a small host that is empty.
        """
        total = supply.total
        if supply.kind == "memory":
            return min(total // 10, _G + total // 200) if self.memory is None else self.memory
        if supply.kind == "space":
            return min(total // 20, _G + total // 1000) if self.disk is None else self.disk
        return 0 if self.disk == 0 else min(total // 20, 50_000)

    def to_recover(self, supply: Supply) -> int:
        """Returns the amount that ends a shortage. It is higher, so that the host does not flap."""
        return self.minimum(supply) * 3 // 2

    def after_a_move(self, supply: Supply) -> int:
        """Returns the amount that must remain once an instance has been moved to the host."""
        return self.minimum(supply) * 2


def describe_pressure(pressure: Mapping[str, str]) -> str:
    """Returns words like "short of memory (90M of 1G was free on the machine)"."""
    parts = (f"{name} ({why})" if why else name for name, why in pressure.items())
    return "short of " + " and of ".join(parts)
