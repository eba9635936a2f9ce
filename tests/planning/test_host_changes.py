"""A running planner follows hosts that join, leave and change, and decides like a new one."""

from random import Random

import pytest
from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.model.report import SETTLED, HostReport
from serviced_sched.model.service import PER_HOST
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.planning.planner import Planner
from tests.support.builders import G, cluster, host, networked_host, service
from tests.support.random_clusters import granted_cluster, networked_cluster, random_cluster


def settle(planner):
    """Runs the planner with workers that always succeed, and returns all its decisions."""
    actions, waiting, snapshot = [], {}, planner.state.snapshot
    for _ in range(60):
        step = planner.step(0)
        actions += step.actions
        waiting |= step.waiting
        for name, document in step.documents.items():
            reports = {each.serial: SETTLED[each.goal] for each in document.assignments}
            planner.set_report(name, HostReport(reports))
        if not (step.actions or step.has_more_work):
            documents = snapshot.host_assignments.items()
            assigned = {name: (d.assignments, d.subnets) for name, d in documents if d.assignments}
            return actions, {key: own for key, own in waiting.items() if own}, assigned
    raise AssertionError("the planner does not settle")


def rooms(ledger):
    requests = {key: PlacementRequest(ledger.service(key)) for key in ledger.snapshot.services}
    return {
        (key, rule.name): room.tolist()
        for key, request in requests.items()
        for rule in ledger.rules
        if (room := rule.room(request)) is not None
    }


def change_hosts(planner, draw, make):
    """Makes a random change to the hosts, and returns which kind it was."""
    snapshot = planner.state.snapshot
    old, model = (
        draw.choice(list(snapshot.hosts.values())),
        draw.choice(list(make(draw).hosts.values())),
    )
    documents = snapshot.host_assignments
    empty = [name for name in snapshot.hosts if name not in documents or documents[name].is_empty]
    kind = draw.choice(["join", "resize", "remove"])
    if kind == "remove" and empty and len(snapshot.hosts) > 1:
        planner.remove_hosts([draw.choice(empty)])
        return kind
    if kind == "resize":
        fields = ("cpu", "memory", "labels", "devices", "pool", "burst", "network")
        changed = {field: getattr(model, field) for field in draw.sample(fields, 3)}
        planner.set_hosts([replace(old, **changed)])
        return kind
    names = [name for name in ["0", "a", "a1", "b", "b1", "c1", "z"] if name not in snapshot.hosts]
    planner.set_hosts(
        replace(model, name=n, unreachable_since=None)
        for n in draw.sample(names, min(len(names), 2))
    )
    return "join"


def with_standbys(draw):
    services = [
        service("web", draw.randint(2, 6), memory=2 * G, standby=True),
        service("agent", PER_HOST),
        service("batch", draw.randint(1, 12), memory=3 * G, strategy="least-waste"),
    ]
    return cluster([draw.choice([host, networked_host])(name) for name in "abc"], services)


@pytest.mark.parametrize(
    "make", [random_cluster, granted_cluster, networked_cluster, with_standbys]
)
@pytest.mark.parametrize(
    "seeds",
    [[*range(20), 118], pytest.param(range(20, 150), marks=pytest.mark.full)],
    ids=["few", "many"],
)
def test_a_warm_planner_equals_a_cold_one_after_hosts_change(make, seeds):
    kinds, actions = set(), 0
    for seed in seeds:
        draw = Random(seed)
        warm = Planner(preview(make(draw), 0).outcome)
        settle(warm)
        for number in range(5):
            kinds.add(change_hosts(warm, draw, make))
            grown = draw.choice(list(warm.state.snapshot.services.values()))
            if number % 2 and grown.instances != PER_HOST:
                warm.set_service(grown.key, replace(grown, instances=grown.instances + 2))
            if number % 2 == 0:
                warm.set_service(f"default.new{number}", service(f"new{number}", 2))
            cold = Planner(warm.state.snapshot)
            assert rooms(warm.state.ledger) == rooms(cold.state.ledger), (seed, number)
            decided = settle(warm)
            assert decided == settle(cold), (seed, number)
            actions += len(decided[0])
    assert actions > 10
    assert kinds >= ({"join", "resize"} if make is with_standbys else {"join", "resize", "remove"})


def test_a_tie_goes_to_the_lowest_name_even_if_that_host_joined_last():
    planner = Planner(cluster("bc"))
    planner.set_hosts([host("a")])
    planner.set_service("default.web", service("web", 3))
    assert [action.host for action in planner.step(0).actions] == ["a", "b", "c"]


def test_a_host_with_an_assignment_cannot_be_removed():
    ledger = Ledger(cluster("ab", [service("web")], {"web": "b"}))
    with pytest.raises(ValueError, match="host b still has assignments"):
        ledger.remove_host("a", "b")
    assert list(ledger.snapshot.hosts) == ledger.table.names == ["a", "b"]
