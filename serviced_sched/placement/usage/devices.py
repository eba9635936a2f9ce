"""Every host's cards of each kind, with what is free of them."""

from collections.abc import Mapping

import numpy as np

from serviced_sched.model.devices import WHOLE, DeviceRequest
from serviced_sched.placement.table import HostTable, Mask, Vector


class DeviceMatrix:
    """Matrices with a row for each host and a column for each card of one kind."""

    def __init__(self, table: HostTable, kind: str) -> None:
        self.devices = [[d for d in host.devices if d.kind == kind] for host in table.hosts]
        counts = np.array([len(own) for own in self.devices], np.int64)
        self.present: Mask = np.arange(counts.max(initial=0)) < counts[:, None]
        self.free: Vector = self.present * np.int64(WHOLE)  # negative where overbooked
        self.pathless: Mask = np.zeros_like(self.present)  # with no CDI name either
        for row, own in enumerate(self.devices):
            if own:
                self.pathless[row, : len(own)] = [not (device.path or device.cdi) for device in own]
        self._of_models: dict[tuple[str, ...], Mask] = {(): self.present}

    def of_models(self, models: tuple[str, ...]) -> Mask:
        if models not in self._of_models:
            wanted, mask = {model.casefold() for model in models}, np.zeros_like(self.present)
            for row, own in enumerate(self.devices):
                mask[row, : len(own)] = [device.model.casefold() in wanted for device in own]
            self._of_models[models] = mask
        return self._of_models[models]

    def usable(self, request: DeviceRequest) -> Mask:
        return self.of_models(request.models) & (self.free >= request.share)

    def needed(self, request: DeviceRequest, row: int) -> int:
        """How many cards one instance takes on this host."""
        suitable = int(self.of_models(request.models)[row].sum()) if request.every else 0
        return max(request.count, suitable)

    def choose(self, request: DeviceRequest, row: int, *, evenly: bool = False) -> list[str]:
        """The fullest cards that fit, which keeps whole ones free; or, `evenly`, the emptiest.

        A snapshot's placement is a fact, so where too few fit it takes the emptiest of the rest.
        """
        free, suits = self.free[row].tolist(), self.of_models(request.models)[row].tolist()

        def order(card: int) -> tuple[bool, bool, int]:
            short = free[card] < request.share
            return not suits[card], short, -free[card] if short or evenly else free[card]

        cards = sorted(range(len(self.devices[row])), key=order)[: self.needed(request, row)]
        return [self.devices[row][card].id for card in sorted(cards)]


class DeviceUsage:
    def __init__(self, table: HostTable) -> None:
        self._table = table
        self._kinds: dict[str, DeviceMatrix] = {}
        self._places: dict[tuple[int, str], tuple[DeviceMatrix, int]] = {}
        self._slots: dict[tuple[int, tuple[str, int]], list[Mapping[str, int]]] = {}
        for kind in {device.kind for host in table.hosts for device in host.devices}:
            cards = self.of_kind(kind)
            for row, own in enumerate(cards.devices):
                self._places |= {(row, device.id): (cards, n) for n, device in enumerate(own)}

    def of_kind(self, kind: str) -> DeviceMatrix:
        if kind not in self._kinds:
            self._kinds[kind] = DeviceMatrix(self._table, kind)
        return self._kinds[kind]

    def hold(self, row: int, slot: tuple[str, int], shares: Mapping[str, int], sign: int) -> None:
        """Those of one `slot` never run at once, so of each card they take their largest share."""
        holds = self._slots.setdefault((row, slot), [])
        self.take(row, _largest(holds), -1)
        (holds.append if sign > 0 else holds.remove)(shares)
        self.take(row, _largest(holds), 1)
        if not holds:
            del self._slots[row, slot]

    def take(self, row: int, shares: Mapping[str, int], sign: int) -> None:
        """A card that its host no longer lists is ignored."""
        for device_id, share in shares.items():
            if place := self._places.get((row, device_id)):
                place[0].free[row, place[1]] -= sign * share

    def grants(
        self, row: int, requests: tuple[DeviceRequest, ...], shares: Mapping[str, int]
    ) -> bool:
        """Whether exactly these shares are free on a host, and are what was asked for."""
        matched = 0
        for request in requests:
            cards = self.of_kind(request.kind)
            usable = zip(cards.devices[row], cards.usable(request)[row], strict=False)
            needed = cards.needed(request, row)
            if sum(ok and shares.get(d.id) == request.share for d, ok in usable) != needed:
                return False
            matched += needed
        return matched == len(shares)


def _largest(holds: list[Mapping[str, int]]) -> dict[str, int]:
    return {card: max(other.get(card, 0) for other in holds) for hold in holds for card in hold}
