"""Picks the host that leaves its pool most even by the cluster score, as Ganeti does."""

from collections.abc import Iterator

import numpy as np

from serviced_sched.placement import HostView, ServiceConfig, room_that_fits

objective = "spread"
accepts_any_host = True
uses_estimates = True

_DECIMALS = 12  # Scores are rounded so that floating-point error does not break ties.


def place(service: ServiceConfig, view: HostView, count: int) -> Iterator[int]:
    load, room = view.load, view.room
    shares, steps, counted = view.reserved_shares()
    hosts = np.maximum(counted.sum(1, keepdims=True), 1)
    for _ in range(count):
        if not room.any():
            return
        rows = np.flatnonzero(room_that_fits(service, load, room))
        offsets = (shares - (shares * counted).sum(1, keepdims=True) / hosts) * counted
        added = (steps * counted)[:, rows]
        growth = added * (2 * offsets[:, rows] + added * (1 - 1 / hosts))
        variances = ((offsets**2).sum(1, keepdims=True) + growth) / hosts
        scores = np.sqrt(variances.clip(0)).sum(0).round(_DECIMALS)
        row = int(rows[np.lexsort((load.instances[rows], scores))[0]])
        yield row
        shares[:, row] += steps[:, row]
        room[row] -= 1
        load.instances[row] += 1
        load.used_cpu[row] += service.requested_millicores
        load.used_memory[row] += service.requested_memory_bytes
