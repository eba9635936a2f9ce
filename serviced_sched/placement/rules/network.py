"""A container on the cluster network needs a host whose network is up, and a free address."""

from typing import TYPE_CHECKING

import numpy as np

from serviced_sched.model.host import Host
from serviced_sched.model.network import NETWORK_FAULT, NETWORK_FORMAT, SUBNET_SLOTS
from serviced_sched.model.service import Service
from serviced_sched.placement.rules.eligibility import HostFactRule
from serviced_sched.placement.rules.interface import UNLIMITED, Rule
from serviced_sched.placement.table import Vector

if TYPE_CHECKING:
    from serviced_sched.placement.ledger import Ledger


class NetworkUpRule(HostFactRule):
    name, stage = "network_up", "allowed"

    @classmethod
    def is_needed(cls, ledger: "Ledger") -> bool:
        has_fault = any(NETWORK_FAULT in host.faults for host in ledger.table.hosts)
        return ledger.subnets.is_in_use or (has_fault and ledger.snapshot.format >= NETWORK_FORMAT)

    def wanted(self, service: Service) -> str | None:
        return NETWORK_FAULT if service.task.needs_address else None

    def admits(self, host: Host, wanted: str) -> bool:
        return wanted not in host.faults

    def refusal(self, service: Service, row: int) -> str:
        return f"{self.table.names[row]} has its cluster network down"

    def fix(self, service: Service, row: int) -> str:
        return "once its network is up (`hosts` shows why it is not)"


class AddressRule(Rule):
    """All hosts draw on one range, so it links them, but only while the range is nearly full."""

    name, stage = "address", "room"

    @classmethod
    def is_needed(cls, ledger: "Ledger") -> bool:
        return ledger.subnets.is_in_use

    def room(self, service: Service) -> Vector | None:
        if self.is_steady(service):
            return None
        book = self.ledger.subnets
        slots = book.demand.free_slots(service.task.group(service.app, service.name))
        return np.where(book.networked, slots + SUBNET_SLOTS * book.demand.free_subnets, UNLIMITED)

    def is_steady(self, service: Service) -> bool:
        """Whether all its instances would have addresses, wherever they went."""
        if not service.task.needs_address:
            return True
        hosts = len(self.table.names)
        count = service.instances if isinstance(service.instances, int) else hosts
        count = max(count, 1) * (1 + service.standby)
        return self.ledger.subnets.has_spare(min(count, hosts + count // SUBNET_SLOTS))

    def refusal(self, service: Service, row: int) -> str:
        network_range = self.ledger.snapshot.settings.network_range
        return (
            f"{self.table.names[row]} has no free address for it, and the network range "
            f"{network_range} has no subnet left"
        )

    def fix(self, service: Service, row: int) -> str:
        return "with a larger range (`config set network-range`)"
