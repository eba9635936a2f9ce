"""Which card each instance takes. What is left of different cards does not add up."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from serviced_sched.model.devices import WHOLE, DeviceRequest, device_claim
from serviced_sched.placement.exact.problem import Problem
from serviced_sched.placement.exact.program import Values, ones


class _Take(NamedTuple):
    column: int  # how many shares are taken
    cards: tuple[str, ...]  # of which: one card, or whole ones that are alike
    share: int
    shared: bool


class CardChoice:
    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._takes: dict[int, list[_Take]] = defaultdict(list)  # by the instances' column
        self._rows: dict[int, int] = {}
        for row, entries in problem.on_host.items():
            asked: dict[str, list[tuple[int, DeviceRequest]]] = defaultdict(list)
            for batch, column in entries:
                for request in batch.service.task.devices:
                    asked[request.kind].append((column, request))
                    self._rows[column] = row
            for kind, requests in asked.items():
                self._limit(row, kind, requests)

    def claims(self, values: Values) -> dict[int, list[tuple[str, ...]]]:
        """For each column, the device claims of each of its instances."""
        found, handed_out = {}, defaultdict[tuple[int, tuple[str, ...]], int](int)
        for column, takes in self._takes.items():
            claims: list[str] = []
            for take in takes:
                number, key = int(values[take.column]), (self._rows[column], take.cards)
                cards = take.cards * number if take.shared else take.cards[handed_out[key] :]
                handed_out[key] += number
                claims += (device_claim(card, take.share) for card in cards[:number])
            # Dealt in turn, so no instance gets one card twice.
            count = int(values[column])
            found[column] = [tuple(claims[turn::count]) for turn in range(count)]
        return found

    def _limit(self, row: int, kind: str, requests: list[tuple[int, DeviceRequest]]) -> None:
        program, cards = self._problem.program, self._problem.ledger.cards.of_kind(kind)
        devices, free = cards.devices[row], cards.free[row].tolist()
        shared = any(request.share < WHOLE for _, request in requests)
        # Telling whole cards of one model apart would only multiply equal solutions.
        lots: dict[str, list[int]] = defaultdict(list)
        for card, device in enumerate(devices):
            if shared or free[card] == WHOLE:
                lots[device.id if shared else device.model].append(card)
        sizes: dict[str, dict[int, int]] = defaultdict(dict)
        for column, request in requests:
            suits, taken = np.flatnonzero(cards.of_models(request.models)[row]), []
            needed = cards.needed(request, row)
            for name, lot in lots.items():
                if lot[0] in suits and free[lot[0]] >= request.share:
                    taken.append(program.column(len(lot) * free[lot[0]] // request.share))
                    sizes[name][taken[-1]] = request.share
                    ids = tuple(devices[card].id for card in lot)
                    self._takes[column].append(_Take(taken[-1], ids, request.share, shared))
                    if shared and needed > 1:
                        program.row([(taken[-1], 1), (column, -1)], 0)
            program.row([*ones(taken), (column, -needed)], 0, 0)
        for name, wanted in sizes.items():
            program.capacity(wanted, sum(free[card] for card in lots[name]))
