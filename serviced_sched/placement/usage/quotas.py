"""How much of its quota each app uses. A slot counts once, however many assignments it has."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec.structs import astuple, replace

from serviced_sched.model.access import NO_QUOTA, Quota
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.names import split_key
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import counted, format_size, to_cores
from serviced_sched.placement.request import PlacementRequest, QuotaSlot
from serviced_sched.placement.table import UNLIMITED
from serviced_sched.placement.usage.interface import AssignmentView
from serviced_sched.placement.usage.volumes import VolumeIndex


def with_default_size(snapshot: Snapshot, service: Service) -> Service:
    """Returns the service with its pool's default CPU and memory where it sets none."""
    default = snapshot.pool(service.pool).default_size
    cpu, memory = service.cpu or default.cpu, service.memory or default.memory
    same = (cpu, memory) == (service.cpu, service.memory)
    return service if same else replace(service, cpu=cpu, memory=memory)


def limits_of(snapshot: Snapshot, app: str) -> dict[str, int]:
    """Returns the app's limit for each resource. It is empty if the app has no quota."""
    quota = grant.quota if (grant := snapshot.grant(app)) else NO_QUOTA
    limits = zip(Quota.__struct_fields__, astuple(quota), strict=True)
    return {resource: limit for resource, limit in limits if limit is not None}


def cost_of(service: Service, count: int = 1) -> dict[str, int]:
    return {"cpu": count * service.cpu, "memory": count * service.memory, "instances": count}


def format_amount(resource: str, number: int) -> str:
    if resource == "instances":
        return counted(number, "instance")
    return f"{to_cores(number)} cpu" if resource == "cpu" else f"{format_size(number)} of memory"


class QuotaUsage:
    """Counts each app's slots against its quota.

    A quota limits only new slots. It never stops a slot that it counts already from moving to
    another host. A request's `quota_slot` says which kind of slot it is for.

    A request for no particular slot is taken to be for the slots that a trial has removed. If there
    are none, it is first for the service's lost slots, because repairs come first.
    """

    def __init__(self, ledger: AssignmentView, volumes: VolumeIndex) -> None:
        self._ledger, self._volumes = ledger, volumes
        self.is_needed = any(g.quota != NO_QUOTA for g in ledger.snapshot.grants.values())
        self.used: dict[str, Counter[str]] = defaultdict(Counter)  # by app, then by resource
        self._limits: dict[str, dict[str, int]] = {}
        # Holds the number of assignments of each slot, by service and then by index.
        self._slots: dict[str, Counter[int]] = defaultdict(Counter)
        self._set_aside: Counter[str] = Counter()
        # Holds, by service, the serials of trial assignments that fill slots counted already.
        self._trial_serials: dict[str, set[int]] = defaultdict(set)
        self.is_ignored = False  # set by `Trial.ignore_quotas`

    def limits(self, app: str) -> dict[str, int]:
        if not self.is_needed or self.is_ignored:
            return {}
        if app not in self._limits:
            self._limits[app] = limits_of(self._ledger.snapshot, app)
        return self._limits[app]

    def has_slot(self, service: str, index: int) -> bool:
        return index in self._slots.get(service, ())

    def slot_kind(self, service: Service, index: int) -> QuotaSlot:
        if not self.limits(service.app):
            return "any"
        return "counted" if self.has_slot(service.key, index) else "new"

    def room(self, request: PlacementRequest) -> int:
        """Returns how many more instances may be placed, on all hosts together."""
        service = request.service
        if not (limits := self.limits(service.app)):
            return UNLIMITED
        used, cost = self.used[service.app], cost_of(service)
        fits = (
            max(limit - used[resource], 0) // cost[resource]
            for resource, limit in limits.items()
            if cost[resource]
        )
        return min(min(fits, default=UNLIMITED) + self._already_counted(request), UNLIMITED)

    def count(self, assignment: Assignment, sign: int) -> None:
        key = assignment.service
        is_tried = assignment.serial in self._trial_serials.get(key, ())
        if assignment.goal == "standby" or assignment.is_freed or is_tried:
            return
        slots = self._slots[key]
        slots[assignment.index] += sign
        if slots[assignment.index] == (sign > 0):  # This is the slot's first or last assignment.
            used, service = self.used[split_key(key)[0]], self._ledger.service(key)
            used["cpu"] += sign * service.cpu
            used["memory"] += sign * service.memory
            used["instances"] += sign
        if not slots[assignment.index]:
            del slots[assignment.index]

    def recount(self, service: Service, sign: int) -> None:
        """Removes (-1) or adds (1) a service's usage around a change, which may resize it."""
        if slots := self._slots.get(service.key):
            self.used[service.app].update(cost_of(service, sign * len(slots)) | {"instances": 0})

    def set_aside(self, assignments: Iterable[Assignment], sign: int) -> None:
        """Keeps counting assignments that a trial removes, so that evicting them frees no quota."""
        if not self.is_needed:
            return
        for assignment in assignments:
            self.count(assignment, sign)
            self._set_aside[assignment.service] += sign * (
                assignment.goal not in ("stop", "standby") and not assignment.is_freed
            )

    def begin_trial(self, assignment: Assignment, request: PlacementRequest) -> None:
        """Notes whether a trial's new assignment fills a slot that is counted already."""
        if self.limits(request.service.app) and self._already_counted(request):
            self._trial_serials[assignment.service].add(assignment.serial)

    def end_trial(self, assignment: Assignment) -> None:
        if serials := self._trial_serials.get(assignment.service):
            serials.discard(assignment.serial)

    def _already_counted(self, request: PlacementRequest) -> int:
        """Returns how many of the requested instances the quota counts already."""
        service = request.service
        if request.quota_slot == "new":
            return 0
        if request.quota_slot == "counted" or self._set_aside[service.key]:
            return UNLIMITED
        return max(
            self._count_lost_slots(service) - len(self._trial_serials.get(service.key, ())), 0
        )

    def _count_lost_slots(self, service: Service) -> int:
        """Counts the service's slots on lost hosts that could be repaired on any host.

        A slot that stays with its data is left out, because it makes a request of its own.
        """
        ledger, table = self._ledger, self._ledger.table
        if service.instances == PER_HOST or not table.lost.any():
            return 0
        rows = (table.lost & (ledger.present_counts(service.key) > 0)).nonzero()[0].tolist()
        hosts = (table.hosts[row] for row in rows)
        return sum(
            assignment.service == service.key and assignment.is_active
            for host in hosts
            if host.is_removed or not self._volumes.stays_with_data(service)
            for assignment in ledger.assignments_on(host.name)
        )
