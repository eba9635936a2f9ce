"""Rules for the cluster network: a container needs a host whose network is up, and an address."""

from collections.abc import Collection, Hashable

import numpy as np

from serviced_sched.model.host import Host
from serviced_sched.model.network import NETWORK_FAULT, NETWORK_FORMAT, SUBNET_SLOTS
from serviced_sched.model.service import Service
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.eligibility import HostFactRule
from serviced_sched.placement.rules.interface import UNLIMITED, LedgerView, Locality, Rule
from serviced_sched.placement.table import Vector


class NetworkUpRule(HostFactRule):
    name, stage = "network_up", "allowed"
    applies_to_running = False

    @classmethod
    def is_needed(cls, ledger: LedgerView) -> bool:
        has_fault = any(NETWORK_FAULT in host.faults for host in ledger.table.hosts)
        return ledger.subnets.is_in_use or (has_fault and ledger.snapshot.format >= NETWORK_FORMAT)

    def wanted(self, service: Service) -> str | None:
        return NETWORK_FAULT if service.task.needs_address else None

    def admits(self, host: Host, wanted: str) -> bool:
        return wanted not in host.faults

    def refusal(self, request: PlacementRequest, row: int) -> str:
        return f"{self.table.names[row]} has its cluster network down"

    def fix(self, request: PlacementRequest, row: int) -> str:
        return "once its network is up (`hosts` shows why it is not)"


class AddressRule(Rule):
    """Requires a free address for the instance.

    All hosts take subnets from one range. So a placement on one host can affect the others, but
    only while the range is nearly full.
    """

    name, stage = "address", "room"

    @classmethod
    def is_needed(cls, ledger: LedgerView) -> bool:
        return ledger.subnets.is_in_use

    def room(self, request: PlacementRequest) -> Vector | None:
        service = request.service
        if self.is_steady(service):
            return None
        subnets = self.ledger.subnets
        slots = subnets.demand.free_slots(service.task.group(service.app, service.name))
        return np.where(
            subnets.networked, slots + SUBNET_SLOTS * subnets.demand.free_subnets, UNLIMITED
        )

    def is_steady(self, service: Service) -> bool:
        """Returns whether all the service's instances would get addresses, on whichever hosts."""
        if not service.task.needs_address:
            return True
        hosts = len(self.table.names)
        count = service.instances if isinstance(service.instances, int) else hosts
        count = max(count, 1) * (1 + service.standby)
        return self.ledger.subnets.has_spare(min(count, hosts + count // SUBNET_SLOTS))

    def refusal(self, request: PlacementRequest, row: int) -> str:
        network_range = self.ledger.snapshot.settings.network_range
        return (
            f"{self.table.names[row]} has no free address for it, and the network range "
            f"{network_range} has no subnet left"
        )

    def fix(self, request: PlacementRequest, row: int) -> str:
        return "with a larger range (`config set network-range`)"

    def locality(self, service: Service) -> Locality:
        return "cluster"

    def can_gain_room(self, service: Service) -> bool:
        return False

    def related(self, service: Service) -> Collection[str]:
        return ()

    def requirement(self, service: Service) -> Hashable:
        return service.task.needs_address

    def guaranteed_repairs(self, wanted: int) -> int:
        """Counts a subnet for each repair, since each instance might need one of its own."""
        subnets = self.ledger.subnets
        return wanted if subnets.has_spare(wanted) else subnets.demand.free_subnets
