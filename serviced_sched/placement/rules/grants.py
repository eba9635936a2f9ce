"""What an app's grant allows: which hosts, and how much on all of them together."""

from typing import TYPE_CHECKING

from serviced_sched.model.access import covers
from serviced_sched.model.service import Service
from serviced_sched.placement.rules.interface import Rule
from serviced_sched.placement.table import Vector
from serviced_sched.placement.usage.quotas import amount, cost_of

if TYPE_CHECKING:
    from serviced_sched.placement.ledger import Ledger

Reach = tuple[tuple[str, ...] | None, tuple[str, ...] | None]  # pools and hosts


class GrantRule(Rule):
    name, stage, defines_scope = "grant", "allowed", True

    def __init__(self, ledger: "Ledger") -> None:
        super().__init__(ledger)
        self._room: dict[Reach, Vector | None] = {(None, None): None}

    def reach(self, service: Service) -> Reach:
        """Services with the same one may use the same hosts."""
        grant = self.ledger.snapshot.grant(service.app)
        return (grant.pools, grant.hosts) if grant else (None, None)

    def room(self, service: Service) -> Vector | None:
        if (reach := self.reach(service)) not in self._room:
            pools, hosts = reach
            self._room[reach] = self.table.room_if(
                lambda host: covers(pools, host.pool) and covers(hosts, host.name)
            )
        return self._room[reach]

    def refusal(self, service: Service, row: int) -> str:
        host = self.table.hosts[row]
        if not covers(self.reach(service)[0], host.pool):
            return f"{host.name} is in pool {host.pool}, which app {service.app} is not granted"
        return f"{host.name} is not granted to app {service.app}"

    def fix(self, service: Service, row: int) -> str:
        return f"once app {service.app} is granted it"

    def why_none(self, service: Service) -> str:
        """Empty if it may use any of the hosts that it is meant for."""
        if (room := self.room(service)) is None:
            return ""
        meant = [
            row
            for row, host in enumerate(self.table.hosts)
            if host.pool == service.pool and service.host in ("", host.name)
        ]
        if not meant or room[meant].any():
            return ""
        where = f"in pool {service.pool}" if not service.host else "that this is pinned to"
        return f"app {service.app} is not authorised to use any host {where}"


class QuotaRule(Rule):
    """It caps a group, but every host is in it, so `total` spares it being asked at each step."""

    name, stage = "quota", "allowed"

    def total(self, service: Service) -> int:
        return self.ledger.quotas.room(service)

    def room(self, service: Service) -> Vector | None:
        return None if self.total(service) else self.table.zeros()

    def refusal(self, service: Service, row: int) -> str:
        return f"{self.table.names[row]} is ruled out, as {self.why_none(service)}"

    def fix(self, service: Service, row: int) -> str:
        return f"with a higher quota for app {service.app}"

    def why_none(self, service: Service) -> str:
        if self.total(service):
            return ""
        book, cost = self.ledger.quotas, cost_of(service)
        used = book.used[service.app]
        short = (
            f"{amount(r, used[r])}, with a quota of {amount(r, limit)}"
            + f", and this needs {amount(r, cost[r])}" * (r != "instances")
            for r, limit in book.limits(service.app).items()
            if cost[r] and used[r] + cost[r] > limit
        )
        return f"app {service.app} has {'; it has '.join(short)}"

    def defined(self, service: Service, sign: int) -> None:
        self.ledger.quotas.recount(service, sign)
