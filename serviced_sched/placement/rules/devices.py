"""The rule for devices such as GPUs, whole or shared.

A share must fit on one device: the free parts of different devices do not add up.
"""

from collections.abc import Hashable, Mapping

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
            room[self._devices_without_path(service, wanted).any(axis=1)] = 0
        return room

    def refusal(self, request: PlacementRequest, row: int) -> str:
        service = request.service
        for wanted in service.task.devices:
            if (lacks_path := self._devices_without_path(service, wanted)[row]).any():
                device = self.ledger.devices.of_kind(wanted.kind).devices[row][lacks_path.argmax()]
                return (
                    f"{self.table.names[row]} cannot pass {device.id} to a container "
                    "(give it a `path` or a `cdi` name in the agent's `device` setting)"
                )
        unmet = [wanted for wanted in service.task.devices if not self._room(wanted)[row]]
        shortages = (self._describe_shortage(wanted, row) for wanted in unmet)
        return f"{self.table.names[row]} {' and '.join(shortages)}"

    def fix(self, request: PlacementRequest, row: int) -> str | None:
        service = request.service
        if any(
            self._devices_without_path(service, wanted)[row].any()
            for wanted in service.task.devices
        ):
            return None
        fixes = []
        for wanted in (wanted for wanted in service.task.devices if not self._room(wanted)[row]):
            matrix = self.ledger.devices.of_kind(wanted.kind)
            free = sorted(matrix.free[row][matrix.of_models(wanted.models)[row]].tolist())
            needed = matrix.needed(wanted, row)
            if len(free) >= needed and free[-needed] > 0:
                fixes.append(f"a {wanted.kind} share of {free[-needed] / WHOLE:g}")
            elif usable := int(matrix.usable(wanted)[row].sum()):
                fixes.append(f"{usable} {wanted.kind} instead of {needed}")
            else:
                return None
        return f"with {' and '.join(fixes)}"

    def distance(self, request: PlacementRequest) -> NDArray[np.float64]:
        """Adds up the missing fraction of each request, plus 1 if no device is of its model."""
        distance = np.zeros(len(self.table))
        for wanted in request.service.task.devices:
            matrix = self.ledger.devices.of_kind(wanted.kind)
            suitable = matrix.of_models(wanted.models)
            offered = np.sort(suitable * matrix.free.clip(0, wanted.share), axis=1)
            met = offered[:, -wanted.count :].sum(axis=1) / (wanted.count * wanted.share)
            if wanted.every:
                met = offered.sum(axis=1) / (suitable.sum(axis=1).clip(1) * wanted.share)
            distance += 1 - met + ~suitable.any(axis=1)
        return distance

    def is_steady(self, service: Service) -> bool:
        return all(wanted.count == 1 or wanted.share == WHOLE for wanted in service.task.devices)

    def locality(self, service: Service) -> Locality:
        return "host" if service.task.devices else "fixed"

    def amounts(self, service: Service) -> Mapping[str, int]:
        """Returns the least that an instance takes of all devices of a kind together."""
        return {wanted.kind: wanted.count * wanted.share for wanted in service.task.devices}

    def free_amount(self, name: str) -> Vector:
        free: Vector = self.ledger.devices.of_kind(name).free.clip(0).sum(axis=1)
        return free

    def requirement(self, service: Service) -> Hashable:
        return service.task.devices

    def may_claim(self, service: Service) -> bool:
        return bool(service.task.devices)

    def claim(self, request: PlacementRequest, row: int) -> tuple[str, ...]:
        claims = []
        for wanted in request.service.task.devices:
            # Filling the same few devices could leave too few different ones for a gang's last
            # members.
            evenly = request.service.gang and wanted.count > 1
            chosen = self.ledger.devices.of_kind(wanted.kind).choose(wanted, row, evenly=evenly)
            claims += [device_claim(device_id, wanted.share) for device_id in chosen]
        return tuple(claims)

    def count_claims(self, assignment: Assignment, row: int, sign: int) -> None:
        if not assignment.is_freed and (shares := claimed_devices(assignment.claims)):
            slot = (
                assignment.id if assignment.goal == "overlap" else assignment.service,
                assignment.index,
            )
            self.ledger.devices.hold(row, slot, shares, sign)

    def _devices_without_path(self, service: Service, wanted: DeviceRequest) -> Mask:
        """Returns the devices that match the request, but that Docker could not find."""
        matrix = self.ledger.devices.of_kind(wanted.kind)
        if service.task.runtime == "docker" and wanted.needs_path:
            return matrix.lacks_path & matrix.of_models(wanted.models)
        return np.zeros_like(matrix.lacks_path)

    def _room(self, wanted: DeviceRequest) -> Vector:
        """Returns how many instances with this request each host can take.

        For shares of several devices the number is an upper bound, but it is 0 exactly when no
        instance fits.
        """
        matrix = self.ledger.devices.of_kind(wanted.kind)
        if wanted.every:
            suitable = matrix.of_models(wanted.models)
            least: Vector = matrix.free.min(axis=1, where=suitable, initial=WHOLE).clip(0)
            return np.where(suitable.any(axis=1), least // wanted.share, 0)
        usable = matrix.usable(wanted)
        shares = (usable * (matrix.free // wanted.share)).sum(axis=1)
        room: Vector = (shares // wanted.count) * (usable.sum(axis=1) >= wanted.count)
        return room

    def _describe_shortage(self, wanted: DeviceRequest, row: int) -> str:
        matrix = self.ledger.devices.of_kind(wanted.kind)
        what = wanted.kind
        if wanted.models:
            what += f" of model {' or '.join(wanted.models)}"
        suitable = np.flatnonzero(matrix.of_models(wanted.models)[row]).tolist()
        if len(suitable) < wanted.count:
            if not suitable:
                return f"has no {what}"
            return f"has {len(suitable)} {what}, not {wanted.count}"
        assignments = self.ledger.assignments_on(self.table.names[row])
        taken = []
        for column in sorted(suitable, key=lambda column: -matrix.free[row, column]):
            device, free = matrix.devices[row][column], max(0, int(matrix.free[row, column]))
            if free < wanted.share:
                holders = [
                    holder_name(each)
                    for each in assignments
                    if device.id in claimed_devices(each.claims)
                ]
                left = f"has {free / WHOLE:g} free and " if free else ""
                taken.append(f"{device.id} {left}is held by {format_list(holders)}")
        part = f", with {wanted.share / WHOLE:g} free" if wanted.share < WHOLE else ""
        return f"lacks {matrix.needed(wanted, row)} {what}{part} ({format_list(taken)})"
