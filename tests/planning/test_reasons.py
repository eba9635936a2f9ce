"""The planner decides by the kind of a reason, and never by its text."""

from random import Random
from typing import get_args

import pytest
from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.model.host import Cordon, Pool
from serviced_sched.model.job import Job, Move
from serviced_sched.model.reasons import Reason, ReasonKind
from serviced_sched.model.service import UpdatePolicy
from serviced_sched.model.task import Task
from serviced_sched.planning.planner import Planner, plan
from serviced_sched.planning.start_order import LEVEL_TIMEOUT
from tests.support.builders import G, cluster, host, redefine, service
from tests.support.operations import explanation

NOW = 1000.0
SEEDS = range(24)
# Code that looks for a phrase misses it in the first wording. Code that looks for "waiting" wrongly
# finds it in the second.
WORDINGS = {
    "backwards": lambda text: text[::-1],
    "all alike": lambda _: "waiting for something",
}
PREEMPTING = [Pool("default", preempt=True)]


def reword(monkeypatch, wording):
    """Patches the field, so that the reasons that are constants are reworded too."""
    monkeypatch.setattr(Reason, "text", property(lambda reason: wording(reason[1])))


def busy_cluster(draw):
    """Returns a cluster with dependencies, services that may preempt, rate limits and jobs."""
    small = [service(f"s{n}", draw.randint(3, 4), memory=draw.randint(1, 2) * G) for n in range(4)]
    snapshot = preview(cluster("abcd", small), NOW).outcome
    snapshot.waiting = {}
    snapshot.pools["default"] = Pool(
        "default",
        preempt=draw.random() < 0.8,
        make_room=draw.random() < 0.5,
        placed_per_cycle=draw.choice([0, 1]),
        starting_per_host=draw.choice([0, 1]),
    )
    new = [
        service("db", state=draw.choice(["running", "stopped"]), start_level=draw.randint(0, 1)),
        service("web", 2, memory=6 * G, priority=2, depends_on=("db",), gang=draw.random() < 0.3),
        service("tiny", 3, memory=G // 4, priority=draw.choice([0, 3])),
        service("large", memory=draw.randint(5, 7) * G, priority=1),
    ]
    snapshot.services |= {each.key: replace(each, order=9) for each in new}
    if draw.random() < 0.5:
        policy = UpdatePolicy(1, draw.choice(["start-first", "stop-first"]))
        redefine(snapshot, "s0", task=Task(image="next"), update_config=policy)
    limit = draw.choice(["", "rate-limit:1:moves"])
    if draw.random() < 0.5:
        snapshot.hosts["a"] = replace(snapshot.hosts["a"], cordon=Cordon("a", NOW))
        snapshot.jobs["1"] = Job("drain", "1", NOW, limit, host="a")
    moves = tuple(Move.of(each) for each in snapshot.assignments() if each.service == "default.s1")
    snapshot.jobs["2"] = Job("reschedule", "2", NOW, limit, moves=moves, service="default.s1")
    return snapshot


def decisions(snapshot):
    """Returns all that the planner decides until the cluster is stable, without any text."""
    planner = Planner(snapshot.fork())
    contested = planner.contested(planner.step(NOW))
    result = preview(snapshot.fork(), NOW)
    return {
        "contested": (contested, result.contested),
        "actions": [
            (each.kind, each.service, each.index, each.host, each.previous_host, each.job)
            for each in result.actions
        ],
        "waiting": {
            key: {index for entry in entries for index in entry.indexes()}
            for key, entries in result.outcome.waiting.items()
        },
        "jobs": {
            job: (status.state, status.done, set(status.skipped), len(status.blocked), status.idle)
            for job, status in result.outcome.progress.items()
        },
    }


@pytest.fixture(scope="module")
def cases():
    snapshots = [busy_cluster(Random(seed)) for seed in SEEDS]
    return [(snapshot, decisions(snapshot)) for snapshot in snapshots]


@pytest.mark.parametrize("wording", WORDINGS)
def test_rewording_every_reason_changes_no_decision(cases, monkeypatch, wording):
    reword(monkeypatch, WORDINGS[wording])
    for seed, (snapshot, expected) in enumerate(cases):
        assert decisions(snapshot) == expected, f"seed {seed}"


@pytest.mark.parametrize(
    ("kind", "mistaken_for"),
    [("gated", "no_room"), ("deferred", "no_room"), ("no_room", "gated"), ("paced", "failed")],
)
def test_the_same_clusters_do_react_to_a_wrong_kind(cases, monkeypatch, kind, mistaken_for):
    """Shows that the rewording test reaches the code that decides by a reason."""
    assert {kind, mistaken_for} <= set(get_args(ReasonKind))
    wrong = property(lambda reason: mistaken_for if reason[0] == kind else reason[0])
    monkeypatch.setattr(Reason, "kind", wrong)
    assert any(decisions(snapshot) != expected for snapshot, expected in cases)


def full_host(*others, **fields):
    """Returns a cluster in which `web` fits only if it preempts `batch`."""
    services = [service("batch", memory=4 * G), service("web", priority=1, **fields), *others]
    return cluster([host("a", memory=4 * G)], services, {"batch": "a"}, PREEMPTING)


@pytest.mark.parametrize("wording", [str, *WORDINGS.values()])
def test_a_service_whose_dependency_is_stopped_does_not_preempt(monkeypatch, wording):
    reword(monkeypatch, wording)
    snapshot = full_host(service("db", state="stopped"), depends_on=("db",))
    result = preview(snapshot, NOW)
    assert result.actions == []
    [waiting] = result.outcome.waiting["default.web"]
    assert waiting.reason == wording("waiting for db, which is stopped")
    assert explanation(result.outcome, "web", 0, NOW)["preempt"] is None


@pytest.mark.parametrize("wording", [str, *WORDINGS.values()])
def test_a_service_that_only_lacks_room_preempts(monkeypatch, wording):
    reword(monkeypatch, wording)
    snapshot = full_host()
    step = plan(snapshot, NOW)
    assert step.documents["a"].assignments[-1].room_made_by == "preempting"
    assert explanation(snapshot, "web", 0, NOW)["preempt"]["host"] == "a"


@pytest.mark.parametrize(("now", "is_due"), [(LEVEL_TIMEOUT - 1, False), (LEVEL_TIMEOUT, True)])
def test_explain_offers_victims_only_once_a_start_level_lets_the_planner_preempt(now, is_due):
    first = service("first", start_level=1, depends_on=("db",))
    snapshot = full_host(first, service("db", state="stopped", start_level=1), start_level=2)
    assert bool(plan(snapshot, now).actions) == is_due
    assert bool(explanation(snapshot, "web", 0, now)["preempt"]) == is_due


def test_a_service_whose_data_may_be_in_use_on_a_lost_host_does_not_preempt():
    services = [
        service("batch", memory=4 * G),
        service("old", state="removed", on_disconnect="wait"),
        service("new", priority=1, renamed_from="old"),
    ]
    hosts = [host("a", memory=4 * G), host("b", unreachable_since=0.0)]
    result = preview(cluster(hosts, services, {"batch": "a", "old": "b"}, PREEMPTING), NOW)
    assert [each for each in result.actions if each.service != "default.old"] == []
    [waiting] = result.outcome.waiting["default.new"]
    assert waiting.reason.startswith("default.old has its data, and b is lost")
