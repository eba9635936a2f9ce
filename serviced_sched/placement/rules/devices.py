"""Cards, whole or shared. What is left of different cards does not add up."""

import numpy as np
from numpy.typing import NDArray

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.devices import WHOLE, DeviceRequest, claimed_devices, device_claim
from serviced_sched.model.service import Service
from serviced_sched.model.units import format_list
from serviced_sched.placement.rules.interface import ClaimingRule, holder_name
from serviced_sched.placement.table import Mask, Vector


class DeviceRule(ClaimingRule):
    name, stage = "device", "room"

    def room(self, service: Service) -> Vector | None:
        if not service.task.devices:
            return None
        room: Vector = np.minimum.reduce([self._room(request) for request in service.task.devices])
        for request in service.task.devices:
            room[self._pathless(service, request).any(axis=1)] = 0
        return room

    def refusal(self, service: Service, row: int) -> str:
        for request in service.task.devices:
            if (pathless := self._pathless(service, request)[row]).any():
                device = self.ledger.cards.of_kind(request.kind).devices[row][pathless.argmax()]
                return (
                    f"{self.table.names[row]} cannot pass {device.id} to a container "
                    "(give it a `path` or a `cdi` name in the agent's `device` setting)"
                )
        short = [request for request in service.task.devices if not self._room(request)[row]]
        return f"{self.table.names[row]} {' and '.join(self._lack(r, row) for r in short)}"

    def fix(self, service: Service, row: int) -> str | None:
        if any(self._pathless(service, request)[row].any() for request in service.task.devices):
            return None
        fixes = []
        for request in (r for r in service.task.devices if not self._room(r)[row]):
            cards = self.ledger.cards.of_kind(request.kind)
            free = sorted(cards.free[row][cards.of_models(request.models)[row]].tolist())
            needed = cards.needed(request, row)
            if len(free) >= needed and free[-needed] > 0:
                fixes.append(f"a {request.kind} share of {free[-needed] / WHOLE:g}")
            elif usable := int(cards.usable(request)[row].sum()):
                fixes.append(f"{usable} {request.kind} instead of {needed}")
            else:
                return None
        return f"with {' and '.join(fixes)}"

    def distance(self, service: Service) -> NDArray[np.float64]:
        """The part of each request that is lacking, and one more where no card suits it."""
        far = np.zeros(len(self.table))
        for request in service.task.devices:
            cards = self.ledger.cards.of_kind(request.kind)
            suitable = cards.of_models(request.models)
            offered = np.sort(suitable * cards.free.clip(0, request.share), axis=1)
            met = offered[:, -request.count :].sum(axis=1) / (request.count * request.share)
            if request.every:
                met = offered.sum(axis=1) / (suitable.sum(axis=1).clip(1) * request.share)
            far += 1 - met + ~suitable.any(axis=1)
        return far

    def is_steady(self, service: Service) -> bool:
        return all(r.count == 1 or r.share == WHOLE for r in service.task.devices)

    def applies(self, service: Service) -> bool:
        return bool(service.task.devices)

    def claim(self, service: Service, row: int) -> tuple[str, ...]:
        claims = []
        for request in service.task.devices:
            # Filling the same few cards could leave a gang's last members too few different ones.
            evenly = service.gang and request.count > 1
            chosen = self.ledger.cards.of_kind(request.kind).choose(request, row, evenly=evenly)
            claims += [device_claim(device_id, request.share) for device_id in chosen]
        return tuple(claims)

    def counted(self, assignment: Assignment, row: int, sign: int) -> None:
        if shares := claimed_devices(assignment.claims):
            slot = (
                assignment.id if assignment.goal == "overlap" else assignment.service,
                assignment.index,
            )
            self.ledger.cards.hold(row, slot, shares, sign)

    def _pathless(self, service: Service, request: DeviceRequest) -> Mask:
        """The cards that suit the request, but that Docker could not find."""
        cards = self.ledger.cards.of_kind(request.kind)
        if service.task.runtime == "docker" and request.needs_path:
            return cards.pathless & cards.of_models(request.models)
        return np.zeros_like(cards.pathless)

    def _room(self, request: DeviceRequest) -> Vector:
        """For shares of several cards this is an upper bound, and exact as to none or some."""
        cards = self.ledger.cards.of_kind(request.kind)
        if request.every:
            suitable = cards.of_models(request.models)
            least: Vector = cards.free.min(axis=1, where=suitable, initial=WHOLE).clip(0)
            return np.where(suitable.any(axis=1), least // request.share, 0)
        usable = cards.usable(request)
        shares = (usable * (cards.free // request.share)).sum(axis=1)
        room: Vector = (shares // request.count) * (usable.sum(axis=1) >= request.count)
        return room

    def _lack(self, request: DeviceRequest, row: int) -> str:
        cards = self.ledger.cards.of_kind(request.kind)
        what = request.kind + f" of model {' or '.join(request.models)}" * bool(request.models)
        suitable = np.flatnonzero(cards.of_models(request.models)[row]).tolist()
        if len(suitable) < request.count:
            return f"has {len(suitable) or 'no'} {what}" + f", not {request.count}" * bool(suitable)
        assignments = self.ledger.assignments_on(self.table.names[row])
        taken = []
        for card in sorted(suitable, key=lambda card: -cards.free[row, card]):
            device, free = cards.devices[row][card], max(0, int(cards.free[row, card]))
            if free < request.share:
                holders = [
                    holder_name(c) for c in assignments if device.id in claimed_devices(c.claims)
                ]
                left = f"has {free / WHOLE:g} free and " * bool(free)
                taken.append(f"{device.id} {left}is held by {format_list(holders)}")
        part = f", with {request.share / WHOLE:g} free," * (request.share < WHOLE)
        return f"lacks {cards.needed(request, row)} {what}{part.rstrip(',')} ({format_list(taken)})"
