"""Every host's devices, such as GPUs, and how much of each is free."""

from collections.abc import Mapping

import numpy as np

from serviced_sched.model.devices import WHOLE, DeviceRequest
from serviced_sched.placement.table import HostTable, Mask, Vector


class DeviceMatrix:
    """The devices of one kind. Each array has a row for each host and a column for each device."""

    def __init__(self, table: HostTable, kind: str) -> None:
        self.devices = [[d for d in host.devices if d.kind == kind] for host in table.hosts]
        counts = np.array([len(on_host) for on_host in self.devices], np.int64)
        self.present: Mask = np.arange(counts.max(initial=0)) < counts[:, None]
        # negative if more than the whole is claimed
        self.free: Vector = self.present * np.int64(WHOLE)
        self.lacks_path: Mask = np.zeros_like(self.present)  # no path, and no CDI name either
        for row, on_host in enumerate(self.devices):
            if on_host:
                self.lacks_path[row, : len(on_host)] = [
                    not (device.path or device.cdi) for device in on_host
                ]
        self._of_models: dict[tuple[str, ...], Mask] = {(): self.present}

    def of_models(self, models: tuple[str, ...]) -> Mask:
        """Returns the devices that are of one of these models, or all devices if none is named."""
        if models not in self._of_models:
            wanted, mask = {model.casefold() for model in models}, np.zeros_like(self.present)
            for row, on_host in enumerate(self.devices):
                mask[row, : len(on_host)] = [
                    device.model.casefold() in wanted for device in on_host
                ]
            self._of_models[models] = mask
        return self._of_models[models]

    def usable(self, request: DeviceRequest) -> Mask:
        """Returns the devices that are of a requested model and have the requested share free."""
        return self.of_models(request.models) & (self.free >= request.share)

    def needed(self, request: DeviceRequest, row: int) -> int:
        """Returns how many devices one instance takes on this host."""
        suitable = int(self.of_models(request.models)[row].sum()) if request.every else 0
        return max(request.count, suitable)

    def choose(self, request: DeviceRequest, row: int, *, evenly: bool = False) -> list[str]:
        """Returns the ids of the devices for a new instance on this host.

        It takes the fullest devices that fit, which keeps whole devices free. With `evenly`, it
        takes the emptiest. A placement in a snapshot cannot be refused, so if too few devices fit,
        it adds the emptiest of the others.
        """
        free, is_suitable = self.free[row].tolist(), self.of_models(request.models)[row].tolist()

        def order(column: int) -> tuple[bool, bool, int]:
            is_too_full = free[column] < request.share
            return (
                not is_suitable[column],
                is_too_full,
                -free[column] if is_too_full or evenly else free[column],
            )

        columns = sorted(range(len(self.devices[row])), key=order)[: self.needed(request, row)]
        return [self.devices[row][column].id for column in sorted(columns)]


class DeviceUsage:
    def __init__(self, table: HostTable) -> None:
        self._table = table
        self._kinds: dict[str, DeviceMatrix] = {}
        self._positions: dict[tuple[int, str], tuple[DeviceMatrix, int]] = {}
        self._slots: dict[tuple[int, tuple[str, int]], list[Mapping[str, int]]] = {}
        for kind in {device.kind for host in table.hosts for device in host.devices}:
            matrix = self.of_kind(kind)
            for row, on_host in enumerate(matrix.devices):
                self._positions |= {
                    (row, device.id): (matrix, n) for n, device in enumerate(on_host)
                }

    def of_kind(self, kind: str) -> DeviceMatrix:
        if kind not in self._kinds:
            self._kinds[kind] = DeviceMatrix(self._table, kind)
        return self._kinds[kind]

    def hold(self, row: int, slot: tuple[str, int], shares: Mapping[str, int], sign: int) -> None:
        """Counts (`sign` 1) or releases (-1) one assignment's shares of devices.

        Assignments with the same `slot` never run at the same time, so only their largest share of
        each device is counted.
        """
        holds = self._slots.setdefault((row, slot), [])
        self.take(row, _largest_shares(holds), -1)
        (holds.append if sign > 0 else holds.remove)(shares)
        self.take(row, _largest_shares(holds), 1)
        if not holds:
            del self._slots[row, slot]

    def take(self, row: int, shares: Mapping[str, int], sign: int) -> None:
        """Subtracts shares from what is free. It ignores a device that the host no longer lists."""
        for device_id, share in shares.items():
            if position := self._positions.get((row, device_id)):
                position[0].free[row, position[1]] -= sign * share

    def can_provide(
        self, row: int, requests: tuple[DeviceRequest, ...], shares: Mapping[str, int]
    ) -> bool:
        """Returns whether these shares are free on the host, and match the requests exactly."""
        matched = 0
        for request in requests:
            matrix = self.of_kind(request.kind)
            usable = zip(matrix.devices[row], matrix.usable(request)[row], strict=False)
            needed = matrix.needed(request, row)
            if sum(ok and shares.get(d.id) == request.share for d, ok in usable) != needed:
                return False
            matched += needed
        return matched == len(shares)


def _largest_shares(holds: list[Mapping[str, int]]) -> dict[str, int]:
    return {
        device_id: max(other.get(device_id, 0) for other in holds)
        for hold in holds
        for device_id in hold
    }
