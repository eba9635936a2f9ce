"""Rules for an app's grant: which hosts the app may use, and its quota on all of them together."""

from collections.abc import Collection, Hashable

from serviced_sched.model.access import covers
from serviced_sched.model.service import Service
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import FixedRule, LedgerView, Locality, Rule
from serviced_sched.placement.table import Vector
from serviced_sched.placement.usage.quotas import cost_of, format_amount

# Holds the patterns of the granted pools and hosts. None allows all.
_GrantedHosts = tuple[tuple[str, ...] | None, tuple[str, ...] | None]


class GrantRule(FixedRule):
    name, stage, defines_scope = "grant", "allowed", True

    def __init__(self, ledger: LedgerView) -> None:
        super().__init__(ledger)
        self._room: dict[_GrantedHosts, Vector | None] = {(None, None): None}

    def requirement(self, service: Service) -> _GrantedHosts:
        grant = self.ledger.snapshot.grant(service.app)
        return (grant.pools, grant.hosts) if grant else (None, None)

    def room(self, request: PlacementRequest) -> Vector | None:
        if (granted := self.requirement(request.service)) not in self._room:
            pools, hosts = granted
            self._room[granted] = self.table.room_if(
                lambda host: covers(pools, host.pool) and covers(hosts, host.name)
            )
        return self._room[granted]

    def refusal(self, request: PlacementRequest, row: int) -> str:
        service = request.service
        host = self.table.hosts[row]
        if not covers(self.requirement(service)[0], host.pool):
            return f"{host.name} is in pool {host.pool}, which app {service.app} is not granted"
        return f"{host.name} is not granted to app {service.app}"

    def fix(self, request: PlacementRequest, row: int) -> str:
        return f"once app {request.service.app} is granted it"

    def why_no_host(self, request: PlacementRequest) -> str:
        """Returns a reason if the app may use none of the hosts that the service is meant for."""
        service = request.service
        if (room := self.room(request)) is None:
            return ""
        intended_rows = [
            row
            for row, host in enumerate(self.table.hosts)
            if host.pool == service.pool and service.host in ("", host.name)
        ]
        if not intended_rows or room[intended_rows].any():
            return ""
        where = f"in pool {service.pool}" if not service.host else "that this is pinned to"
        return f"app {service.app} is not authorised to use any host {where}"


class QuotaRule(Rule):
    """Limits an app's total over all hosts.

    The limit is the same for every host, so `total` enforces it, and the rule need not be asked
    again after each instance.
    """

    name, stage = "quota", "allowed"

    def total(self, request: PlacementRequest) -> int:
        return self.ledger.quotas.room(request)

    def room(self, request: PlacementRequest) -> Vector | None:
        return None if self.total(request) else self.table.zeros()

    def refusal(self, request: PlacementRequest, row: int) -> str:
        return f"{self.table.names[row]} is ruled out, as {self.why_no_host(request)}"

    def fix(self, request: PlacementRequest, row: int) -> str:
        return f"with a higher quota for app {request.service.app}"

    def why_no_host(self, request: PlacementRequest) -> str:
        service = request.service
        if self.total(request):
            return ""
        usage, cost = self.ledger.quotas, cost_of(service)
        used = usage.used[service.app]
        exceeded = (
            f"{format_amount(r, used[r])}, with a quota of {format_amount(r, limit)}"
            + ("" if r == "instances" else f", and this needs {format_amount(r, cost[r])}")
            for r, limit in usage.limits(service.app).items()
            if cost[r] and used[r] + cost[r] > limit
        )
        return f"app {service.app} has {'; it has '.join(exceeded)}"

    def is_steady(self, service: Service) -> bool:
        return True

    def locality(self, service: Service) -> Locality:
        return "cluster"

    def can_gain_room(self, service: Service) -> bool:
        return False

    def related(self, service: Service) -> Collection[str]:
        return ()

    def requirement(self, service: Service) -> Hashable:
        return None

    def guaranteed_repairs(self, wanted: int) -> int:
        """Covers every repair, because a repair fills a slot that the quota counts already."""
        return wanted
