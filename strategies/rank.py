"""Picks the host for which an arithmetic expression is highest, as OpenNebula's scheduler does."""

from collections.abc import Mapping

import numpy as np

from serviced_sched.placement import HostView, ServiceConfig, parse_ranking, room_that_fits

accepts_any_host = True
uses_estimates = True

PRESETS = {
    "striping": "-instances",
    "packing": "instances",
    "load-aware": "idle_cpu",
    "fixed": "priority",
}


def check_options(options: Mapping[str, str]) -> frozenset[str]:
    if unknown := sorted(options.keys() - {"by"}):
        raise ValueError(f"rank has no option {unknown[0]!r}; it takes only 'by'")
    return parse_ranking(_ranking(options)).names


def place(service: ServiceConfig, view: HostView, count: int) -> list[int]:
    """Returns only the picks that earlier picks in this batch cannot change.

    The scheduler asks again for the rest, with these picks counted.
    """
    room = room_that_fits(service, view.load, view.room)
    ranking = _ranking(service.options)
    ranks = np.where(room > 0, view.evaluate(ranking), -np.inf)
    best: list[int] = np.flatnonzero(ranks == ranks.max())[:count].tolist()
    # Each pick ranks its host below the others that tied, so each of them gets one instance.
    if ranking == PRESETS["striping"]:
        return best
    stays_best = ranking in (PRESETS["packing"], PRESETS["fixed"])
    return best[:1] * (min(count, int(room[best[0]])) if stays_best else 1)


def _ranking(options: Mapping[str, str]) -> str:
    by = options.get("by", "").strip() or "striping"
    return PRESETS.get(by.lower(), by)
