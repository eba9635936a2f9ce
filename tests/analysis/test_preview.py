"""A preview that fast-forwards an update ends where the planner's own steps do."""

import random

import pytest

from serviced_sched.analysis.preview import preview
from serviced_sched.model.service import UpdatePolicy
from serviced_sched.model.task import Task
from serviced_sched.planning.planner import Planner
from tests.support.builders import G, cluster, host, redefine, service


def cluster_with_updates(draw):
    hosts = [host(name, memory=draw.randrange(3, 12) * G) for name in "abcde"]
    names = ["web", "api"][: draw.randint(1, 2)]
    snapshot = preview(cluster(hosts, [service(n, draw.randint(2, 9)) for n in names]), 0).outcome
    for name in names:
        order = draw.choice(["auto", "start-first", "stop-first"])
        redefine(
            snapshot,
            name,
            task=Task(image="v2"),
            memory=draw.choice([G, G, 2 * G]),
            min_available=draw.choice([0, 1, "75%", "100%"]),
            strategy=draw.choice(["balance", "pack", "prefer-separate", "require-separate"]),
            update_config=UpdatePolicy(draw.choice([1, 1, 2, 3]), order),
        )
    return snapshot


def summarize(result):
    actions = sorted((a.service, a.index, a.kind, a.host, a.warning) for a in result.actions)
    assignments = sorted(
        (c.service, c.index, c.host, c.revision) for c in result.outcome.assignments()
    )
    return actions, assignments, result.outcome.waiting, len(result.outcome.open_jobs())


@pytest.mark.parametrize(
    "seed", [*range(20), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(20, 400))]
)
def test_fast_forwarding_changes_no_outcome(monkeypatch, seed):
    snapshot = cluster_with_updates(random.Random(seed))
    forwarded = preview(snapshot, 0)
    monkeypatch.setattr("serviced_sched.analysis.preview.fast_forward", lambda *_, **__: None)
    assert summarize(forwarded) == summarize(preview(snapshot, 0))


def test_a_large_update_takes_few_steps(monkeypatch):
    snapshot = cluster([host("a", memory=200 * G)], [service("web", 100)], {"web": "a" * 100})
    redefine(snapshot, "web", task=Task(image="v2"))
    steps, step = [], Planner.step
    monkeypatch.setattr(Planner, "step", lambda self, now: steps.append(now) or step(self, now))
    assert len(preview(snapshot, 0).actions) == 100
    assert len(steps) < 10
