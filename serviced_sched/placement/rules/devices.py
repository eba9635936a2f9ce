"""Cards, whole or shared. What is left of different cards does not add up."""

from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.devices import WHOLE, DeviceRequest, claimed_devices, device_claim
from serviced_sched.model.service import Service
from serviced_sched.model.units import format_list
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.interface import (
    ClaimingRule,
    HostLocalRule,
    Locality,
    holder_name,
)
from serviced_sched.placement.table import Mask, Vector


class DeviceRule(ClaimingRule, HostLocalRule):
    name, stage = "device", "room"

    def room(self, request: PlacementRequest) -> Vector | None:
        service = request.service
        if not service.task.devices:
            return None
        room: Vector = np.minimum.reduce([self._room(wanted) for wanted in service.task.devices])
        for wanted in service.task.devices:
            room[self._pathless(service, wanted).any(axis=1)] = 0
        return room

    def refusal(self, request: PlacementRequest, row: int) -> str:
        service = request.service
        for wanted in service.task.devices:
            if (pathless := self._pathless(service, wanted)[row]).any():
                device = self.ledger.devices.of_kind(wanted.kind).devices[row][pathless.argmax()]
                return (
                    f"{self.table.names[row]} cannot pass {device.id} to a container "
                    "(give it a `path` or a `cdi` name in the agent's `device` setting)"
                )
        short = [wanted for wanted in service.task.devices if not self._room(wanted)[row]]
        return f"{self.table.names[row]} {' and '.join(self._lack(r, row) for r in short)}"

    def fix(self, request: PlacementRequest, row: int) -> str | None:
        service = request.service
        if any(self._pathless(service, wanted)[row].any() for wanted in service.task.devices):
            return None
        fixes = []
        for wanted in (r for r in service.task.devices if not self._room(r)[row]):
            cards = self.ledger.devices.of_kind(wanted.kind)
            free = sorted(cards.free[row][cards.of_models(wanted.models)[row]].tolist())
            needed = cards.needed(wanted, row)
            if len(free) >= needed and free[-needed] > 0:
                fixes.append(f"a {wanted.kind} share of {free[-needed] / WHOLE:g}")
            elif usable := int(cards.usable(wanted)[row].sum()):
                fixes.append(f"{usable} {wanted.kind} instead of {needed}")
            else:
                return None
        return f"with {' and '.join(fixes)}"

    def distance(self, request: PlacementRequest) -> NDArray[np.float64]:
        """The part of each request that is lacking, and one more where no card suits it."""
        far = np.zeros(len(self.table))
        for wanted in request.service.task.devices:
            cards = self.ledger.devices.of_kind(wanted.kind)
            suitable = cards.of_models(wanted.models)
            offered = np.sort(suitable * cards.free.clip(0, wanted.share), axis=1)
            met = offered[:, -wanted.count :].sum(axis=1) / (wanted.count * wanted.share)
            if wanted.every:
                met = offered.sum(axis=1) / (suitable.sum(axis=1).clip(1) * wanted.share)
            far += 1 - met + ~suitable.any(axis=1)
        return far

    def is_steady(self, service: Service) -> bool:
        return all(r.count == 1 or r.share == WHOLE for r in service.task.devices)

    def locality(self, service: Service) -> Locality:
        return "host" if service.task.devices else "fixed"

    def requirement(self, service: Service) -> Hashable:
        return service.task.devices

    def may_claim(self, service: Service) -> bool:
        return bool(service.task.devices)

    def claim(self, request: PlacementRequest, row: int) -> tuple[str, ...]:
        claims = []
        for wanted in request.service.task.devices:
            # Filling the same few cards could leave a gang's last members too few different ones.
            evenly = request.service.gang and wanted.count > 1
            chosen = self.ledger.devices.of_kind(wanted.kind).choose(wanted, row, evenly=evenly)
            claims += [device_claim(device_id, wanted.share) for device_id in chosen]
        return tuple(claims)

    def count_claims(self, assignment: Assignment, row: int, sign: int) -> None:
        if shares := claimed_devices(assignment.claims):
            slot = (
                assignment.id if assignment.goal == "overlap" else assignment.service,
                assignment.index,
            )
            self.ledger.devices.hold(row, slot, shares, sign)

    def _pathless(self, service: Service, wanted: DeviceRequest) -> Mask:
        """The cards that suit the request, but that Docker could not find."""
        cards = self.ledger.devices.of_kind(wanted.kind)
        if service.task.runtime == "docker" and wanted.needs_path:
            return cards.pathless & cards.of_models(wanted.models)
        return np.zeros_like(cards.pathless)

    def _room(self, wanted: DeviceRequest) -> Vector:
        """For shares of several cards this is an upper bound, and exact as to none or some."""
        cards = self.ledger.devices.of_kind(wanted.kind)
        if wanted.every:
            suitable = cards.of_models(wanted.models)
            least: Vector = cards.free.min(axis=1, where=suitable, initial=WHOLE).clip(0)
            return np.where(suitable.any(axis=1), least // wanted.share, 0)
        usable = cards.usable(wanted)
        shares = (usable * (cards.free // wanted.share)).sum(axis=1)
        room: Vector = (shares // wanted.count) * (usable.sum(axis=1) >= wanted.count)
        return room

    def _lack(self, wanted: DeviceRequest, row: int) -> str:
        cards = self.ledger.devices.of_kind(wanted.kind)
        what = wanted.kind + f" of model {' or '.join(wanted.models)}" * bool(wanted.models)
        suitable = np.flatnonzero(cards.of_models(wanted.models)[row]).tolist()
        if len(suitable) < wanted.count:
            return f"has {len(suitable) or 'no'} {what}" + f", not {wanted.count}" * bool(suitable)
        assignments = self.ledger.assignments_on(self.table.names[row])
        taken = []
        for card in sorted(suitable, key=lambda card: -cards.free[row, card]):
            device, free = cards.devices[row][card], max(0, int(cards.free[row, card]))
            if free < wanted.share:
                holders = [
                    holder_name(c) for c in assignments if device.id in claimed_devices(c.claims)
                ]
                left = f"has {free / WHOLE:g} free and " * bool(free)
                taken.append(f"{device.id} {left}is held by {format_list(holders)}")
        part = f", with {wanted.share / WHOLE:g} free," * (wanted.share < WHOLE)
        return f"lacks {cards.needed(wanted, row)} {what}{part.rstrip(',')} ({format_list(taken)})"
