"""Tests the listings' filters and pages, and how much work they take."""

from collections import Counter
from random import Random

import pytest
from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.api.metrics import cluster_metrics
from serviced_sched.model.errors import BadInput, NotFound
from serviced_sched.model.report import AssignmentReport, HostReport
from serviced_sched.operations.listings import index, instances
from serviced_sched.operations.listings.query import Paging, Selection
from serviced_sched.operations.listings.views import Views, ViewsFactory
from tests.support.builders import cluster, host, service
from tests.support.random_clusters import random_cluster


def make_troubled_cluster(seed):
    """Returns a random cluster with every kind of problem that a listing has to show."""
    rng = Random(seed)
    snapshot = random_cluster(rng)
    if seed % 3:
        snapshot = preview(snapshot, 0).outcome
    for key, each in list(snapshot.services.items()):
        changes = {
            "instances": rng.choice([each.instances] * 4 + [0, 2, 6, "per-host"]),
            "state": rng.choice(["running"] * 6 + ["paused", "stopped"]),
            "on_disconnect": rng.choice(["replace", "replace", "wait"]),
            "change_options": rng.choice([(), (), ("restartAllOnInstanceZeroDown",)]),
        }
        snapshot.services[key] = replace(each, **changes)
        if rng.random() < 0.1:
            del snapshot.services[key]
    for name, document in snapshot.host_assignments.items():
        goals = ["run"] * 9 + ["stop", "hold", "overlap", "standby"]
        assignments = tuple(
            replace(assignment, goal=rng.choice(goals)) for assignment in document.assignments
        )
        phases = ["running", "running", "assigned", "failed"]
        reports = {c.serial: AssignmentReport(rng.choice(phases), ready=True) for c in assignments}
        snapshot.reports[name] = HostReport(reports)
        if lost := rng.random() < 0.15:
            snapshot.hosts[name] = replace(snapshot.hosts[name], unreachable_since=-999)
        snapshot.host_assignments[name] = replace(document, assignments=assignments, lost=lost)
    return snapshot


def read_all_pages(listing, wanted, size):
    page = listing(wanted, Paging(size))
    rows = list(page)
    while page.cursor:
        assert len(page) == size
        page = listing(wanted, Paging(size, page.cursor))
        assert page
        rows += page
    return rows


@pytest.mark.parametrize("seeds", [range(25), pytest.param(range(25, 500), marks=pytest.mark.full)])
def test_filters_pages_and_counts_agree_with_the_whole_list(seeds):
    for seed in seeds:
        snapshot = make_troubled_cluster(seed)
        views = Views(snapshot)
        rows, hosts = views.instances(), views.hosts()
        for listing in (views.instances, views.services, views.hosts):
            assert read_all_pages(listing, Selection(), 1 + seed % 3) == listing(), seed
        for each in hosts:
            wanted = Selection(host=each["name"])
            assert views.hosts(wanted) == [each], seed
            assert read_all_pages(views.instances, wanted, 2) == [
                row for row in rows if row["host"] == each["name"]
            ]
        for state in instances.INSTANCE_STATES:
            expected = [row for row in rows if row["state"] == state]
            assert views.instances(Selection(states=[state])) == expected, seed
        defined = (row for row in rows if f"default.{row['service']}" in snapshot.services)
        assert views.counts()["instances"] == Counter(row["state"] for row in defined), seed


def test_a_listing_of_part_of_the_cluster_agrees_with_the_planners_full_state():
    for seed in range(60):
        views = Views(make_troubled_cluster(seed))
        for each in views.sorted_services():
            [(_, summary)] = views.index.summarise_slots([each])
            assert list(summary.vacancies) == views.vacancies(each), seed
        ledger = views.state.ledger
        for row, shown in enumerate(views.hosts()):
            assert shown["reserved"]["memory"] == ledger.table.used_memory[row], seed
            assert shown["held_for_standbys"]["memory"] == ledger.table.held_memory[row], seed
            assert shown["instances"] == ledger.table.instances[row], seed
            for store in shown["datastores"]:
                free = ledger.disks.free(ledger.disks.datastores[store["name"]])
                assert store["free"] == free[row], seed


def test_the_views_factory_follows_the_cluster_from_any_state_to_any_other():
    factory = ViewsFactory()
    for seed in range(20):
        snapshot = make_troubled_cluster(seed)
        assert factory.make_views(snapshot).instances() == Views(snapshot).instances()


def test_paging_continues_after_a_row_that_was_removed():
    services = [service(name, 2) for name in "xyz"]
    first = Views(cluster("a", services)).instances(paging=Paging(3))
    rest = Views(cluster("a", services[::2])).instances(paging=Paging(3, first.cursor))
    assert [f"{row['service']}{row['index']}" for row in first + rest] == [
        *("x0", "x1", "y0", "z0", "z1")
    ]


def test_an_instance_is_listed_in_its_hosts_pool_or_while_pending_in_its_services_pool():
    hosts = [host("a"), host("b", pool="other")]
    views = Views(cluster(hosts, [service("web", 3, pool="other")], {"web": "ab"}))
    assert [row["index"] for row in views.instances(Selection(pool="other"))] == [1, 2]
    assert [row["name"] for row in views.hosts(Selection(pool="other"))] == ["b"]
    assert views.services(Selection(pool="default")) == []


def test_an_invalid_filter_or_cursor_is_refused():
    views = Views(cluster(["alpha", "beta"], [service("web", 2)]))
    with pytest.raises(NotFound, match="did you mean alpha"):
        views.instances(Selection(host="alpah"))
    with pytest.raises(BadInput, match="'pending' is not one of ready"):
        views.hosts(Selection(states=["pending"]))
    for cursor in ("", "é", "abc", views.hosts(paging=Paging(1)).cursor):
        with pytest.raises(BadInput, match="not a cursor of this listing"):
            views.instances(paging=Paging(1, cursor))


@pytest.fixture
def work(monkeypatch):
    counts = Counter()

    def count(module, name, amount):
        real = getattr(module, name)

        def counting(*arguments):
            counts.update(amount(*arguments))
            return real(*arguments)

        monkeypatch.setattr(module, name, counting)

    count(index, "_group_by_service", lambda document: {"documents": document is not None})
    count(instances, "Instance", lambda *_: ["instances"])
    count(
        index,
        "PlanState",
        lambda s: {"hosts": len(s.hosts), "assignments": len([*s.assignments()])},
    )
    return counts


def make_large_cluster(size):
    """Returns a cluster with five hosts per service and five services per host.

    The first service also has one pending instance.
    """
    names = [f"{number:03}" for number in range(size)]
    services = [service(f"s{name}", 5 + (name == "000")) for name in names]
    placed = {f"s{name}": [names[n - k] for k in range(5)] for n, name in enumerate(names)}
    return Views(cluster(names, services, placed)).index.snapshot


@pytest.mark.parametrize(
    ("ask", "expected"),
    [
        (lambda v: v.instances(Selection(["s007"])), {"instances": 5}),
        (lambda v: v.instances(Selection(host="000")), {"instances": 5}),
        (lambda v: v.instances(paging=Paging(20)), {"instances": 21, "hosts": 5, "assignments": 5}),
        (
            lambda v: v.instances(Selection(states=["pending"])),
            {"instances": 1, "hosts": 5, "assignments": 5},
        ),
        (lambda v: v.services(Selection(host="007")), {"instances": 25}),
        (lambda v: v.hosts(paging=Paging(3)), {"hosts": 3}),
        (lambda v: v.counts(), {"hosts": 5, "assignments": 5}),
        (lambda v: list(cluster_metrics(v.snapshot, 0, v.factory)), {"hosts": 5, "assignments": 5}),
    ],
)
def test_the_work_depends_on_the_size_of_the_answer_and_not_of_the_cluster(work, ask, expected):
    factory, snapshot = ViewsFactory(), make_large_cluster(100)
    factory.make_views(snapshot)
    work.clear()
    views = factory.make_views(snapshot.fork())
    views.factory = factory
    ask(views)
    assert +work == expected


def test_only_the_documents_that_have_changed_are_read_again(work):
    factory, snapshot = ViewsFactory(), make_large_cluster(100)
    factory.make_views(snapshot)
    work.clear()
    snapshot.host_assignments["007"] = replace(snapshot.host_assignments["007"], assignments=())
    assert len(factory.make_views(snapshot).instances(Selection(states=["pending"]))) == 6
    assert work["documents"] == 2  # the old one and the new one
