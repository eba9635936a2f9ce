"""Lets the solver choose which device, such as a GPU, each instance takes."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from serviced_sched.analysis.solver.integer_program import Values, sum_of
from serviced_sched.analysis.solver.problem import Problem
from serviced_sched.model.devices import WHOLE, DeviceRequest, device_claim


class _DeviceColumn(NamedTuple):
    """A column that counts what one batch takes from one set of devices on a host."""

    column: int  # Its value is the number of shares taken.
    device_ids: tuple[str, ...]  # One shared device, or whole devices of the same model.
    share: int
    shared: bool


class DeviceChoice:
    """Adds the columns that choose devices, and reads the choice back from a solution.

    The devices cannot be one total, because what is free on different devices does not add up.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        # The key is the column that counts the instances.
        self._device_columns: dict[int, list[_DeviceColumn]] = defaultdict(list)
        self._rows: dict[int, int] = {}
        for row, entries in problem.on_host.items():
            asked: dict[str, list[tuple[int, DeviceRequest]]] = defaultdict(list)
            for batch, column in entries:
                for request in batch.service.task.devices:
                    asked[request.kind].append((column, request))
                    self._rows[column] = row
            for kind, requests in asked.items():
                self._limit_kind(row, kind, requests)

    def claims(self, values: Values) -> dict[int, list[tuple[str, ...]]]:
        """Returns, for each column of instances, the device claims of each instance."""
        found, handed_out = {}, defaultdict[tuple[int, tuple[str, ...]], int](int)
        for column, device_columns in self._device_columns.items():
            claims: list[str] = []
            for each in device_columns:
                number, key = int(values[each.column]), (self._rows[column], each.device_ids)
                ids = (
                    each.device_ids * number if each.shared else each.device_ids[handed_out[key] :]
                )
                handed_out[key] += number
                claims += (device_claim(device_id, each.share) for device_id in ids[:number])
            # The claims are handed out in turn, so that no instance gets the same device twice.
            count = int(values[column])
            found[column] = [tuple(claims[turn::count]) for turn in range(count)]
        return found

    def _limit_kind(self, row: int, kind: str, requests: list[tuple[int, DeviceRequest]]) -> None:
        program, usage = self._problem.program, self._problem.ledger.devices.of_kind(kind)
        devices, free = usage.devices[row], usage.free[row].tolist()
        shared = any(request.share < WHOLE for _, request in requests)
        # Whole devices of one model form one set. Separate columns for them would only give the
        # solver many equal solutions to search.
        device_sets: dict[str, list[int]] = defaultdict(list)
        for position, device in enumerate(devices):
            if shared or free[position] == WHOLE:
                device_sets[device.id if shared else device.model].append(position)
        sizes: dict[str, dict[int, int]] = defaultdict(dict)
        for column, request in requests:
            suitable, taken = np.flatnonzero(usage.of_models(request.models)[row]), []
            needed = usage.needed(request, row)
            for name, positions in device_sets.items():
                if positions[0] in suitable and free[positions[0]] >= request.share:
                    taken.append(
                        program.add_column(len(positions) * free[positions[0]] // request.share)
                    )
                    sizes[name][taken[-1]] = request.share
                    ids = tuple(devices[position].id for position in positions)
                    self._device_columns[column].append(
                        _DeviceColumn(taken[-1], ids, request.share, shared)
                    )
                    if shared and needed > 1:
                        program.add_row([(taken[-1], 1), (column, -1)], 0)
            program.add_row([*sum_of(taken), (column, -needed)], 0, 0)
        for name, wanted in sizes.items():
            program.add_capacity(wanted, sum(free[position] for position in device_sets[name]))
