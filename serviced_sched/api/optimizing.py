"""A request for exact placement, and its outcome as JSON."""

from typing import NamedTuple

from serviced_sched.api.views import Json
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.placement.exact.solving import Aim
from serviced_sched.planning.optimizing import Optimization, optimize


class Optimize(NamedTuple):
    time_limit: float
    fewest_hosts: bool = False

    def run(self, snapshot: Snapshot, now: float) -> Optimization:
        aim: Aim = "fewest-hosts" if self.fewest_hosts else "strategies"
        return optimize(snapshot, now, self.time_limit, aim)


def optimization_report(result: Optimization) -> Json:
    best, ordinary = result.best, result.ordinary
    return {
        "status": result.status,
        "improved": bool(result.suggestions),
        "wanted": result.wanted.total(),
        "placed": best.placed.total(),
        "ordinary_placed": ordinary.placed.total(),
        "hosts": best.hosts,
        "ordinary_hosts": ordinary.hosts,
        "hosts_bound": result.hosts_bound,
        "gap": round(result.gap, 6),
        "priorities": [
            {
                "priority": priority,
                "wanted": wanted,
                "placed": best.placed[priority],
                "ordinary_placed": ordinary.placed[priority],
                "bound": result.bounds[priority],
            }
            for priority, wanted in sorted(result.wanted.items(), reverse=True)
        ],
        "notes": result.notes,
        "proposal": [
            {"service": s.service, "index": s.index, "host": s.host, "claims": list(s.claims)}
            for s in result.suggestions
        ],
    }
