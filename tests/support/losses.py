"""Clusters for tests of host loss, and a brute-force answer to compare with."""

import json
from pathlib import Path

from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.formats.load import load_snapshot
from tests.support.builders import G, cluster, host, service
from tests.support.checker import Checker
from tests.support.random_clusters import MEANINGS, random_cluster

GANETI = Path(__file__).parents[1] / "data/ganeti/redundancy"
STUCK = {
    name: entry["stuck"]
    for name, entry in json.loads((GANETI / "expected.json").read_text())["files"].items()
}


def ganeti(name):
    return load_snapshot(GANETI / name)[0]


def sized(hosts, sizes, **fields):
    """Returns a cluster of one-instance services.

    `hosts` gives each host's memory, and `sizes` the memory of each service on it.
    """
    own = {f"{at}{n}": (at, size) for at in sizes for n, size in enumerate(sizes[at])}
    return cluster(
        [host(name, memory=size * G) for name, size in hosts.items()],
        [service(name, memory=size * G, **fields) for name, (_, size) in own.items()],
        {name: [at] for name, (at, _) in own.items()},
    )


def settled_cluster(draw, make=random_cluster):
    """Returns a random cluster with every kind of rule, all hosts up, and nothing pending."""
    snapshot = make(draw)
    for name, each in snapshot.hosts.items():
        roomier = {"memory": each.memory * draw.randint(1, 2), "cpu": each.cpu * draw.randint(1, 3)}
        snapshot.hosts[name] = replace(each, unreachable_since=None, **roomier)
    snapshot = preview(snapshot, 0).outcome
    for key, each in snapshot.services.items():
        count = sum(assignment.service == key for assignment in snapshot.assignments())
        snapshot.services[key] = replace(each, instances=count)
    return snapshot


def fewest_stuck(snapshot, gone):
    """Returns the fewest instances that stay unplaced after losing these hosts.

    It uses the independent checker, and tries every order and every placement.
    """
    snapshot = snapshot.fork()
    for name in gone:
        snapshot.hosts[name] = replace(snapshot.hosts[name], unreachable_since=-999)
        snapshot.host_assignments[name] = replace(snapshot.host_assignments[name], lost=True)
    checker, seen = Checker(snapshot, MEANINGS), {}
    slots = frozenset((c.service, c.index) for c in snapshot.assignments() if c.host in gone)

    def search(left, placed):
        if placed in seen:
            return seen[placed]
        gangs = {key for key, _ in left if snapshot.services[key].gang}
        best = len(left | {slot for slot in slots if slot[0] in gangs})
        for key, index in sorted(left):
            if not best:
                break
            for place in checker.places(snapshot.services[key], index):
                checker.instances.append(place)
                step = repr((key, place.host, place.devices, place.stores and index))
                best = best and min(
                    best, search(left - {(key, index)}, tuple(sorted((*placed, step))))
                )
                checker.instances.pop()
        seen[placed] = best
        return best

    return search(slots, ())
