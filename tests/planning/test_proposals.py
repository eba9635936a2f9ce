"""The planner adopts a proposal only as far as the rules allow."""

import pytest

from serviced_sched.analysis.preview import preview
from serviced_sched.model.action import Proposal, Suggestion
from serviced_sched.model.host import Pool
from serviced_sched.planning.planner import Planner, plan
from tests.support.builders import G, cluster, service, where


def fragmented_cluster(pools=(), **big):
    """Builds a cluster where `balance` puts a small instance on each host, so `big` cannot fit."""
    services = [service("small", 2, memory=3 * G), service("big", memory=6 * G, **big)]
    return cluster("ab", services, pools=pools)


def propose(snapshot, *placements, expires=60):
    suggestions = (Suggestion(f"default.{name}", *rest) for name, *rest in placements)
    snapshot.proposals["p"] = Proposal(tuple(suggestions), expires)
    return snapshot


ALL_FIT = ("small", 0, "b"), ("small", 1, "b"), ("big", 0, "a")


def test_a_proposal_is_adopted_once():
    step = plan(propose(fragmented_cluster(), *ALL_FIT), 0)
    assert sorted(action.host for action in step.actions) == ["a", "b", "b"]
    assert step.used_proposals == ("p",)


@pytest.mark.parametrize(
    ("placements", "expires"),
    [
        (ALL_FIT, -1),
        ([("gone", 0, "a"), ("small", 7, "a"), ("small", 0, "gone")], 60),
        ([("small", 0, "b", ("device:gpu0=1000",))], 60),
    ],
)
def test_a_stale_proposal_changes_nothing(placements, expires):
    step = plan(propose(fragmented_cluster(), *placements, expires=expires), 0)
    assert (step.actions, step.used_proposals) == (plan(fragmented_cluster(), 0).actions, ("p",))


def test_a_suggestion_that_no_longer_fits_is_placed_in_the_ordinary_way():
    snapshot = cluster("ab", [service("old", memory=8 * G), service("new")], {"old": "b"})
    assert where(preview(propose(snapshot, ("new", 0, "b")), 0).outcome, "new") == {0: "a"}


def test_a_proposal_takes_no_room_from_a_higher_priority_that_came_later():
    services = [service("low", memory=6 * G), service("high", memory=6 * G, priority=1)]
    step = plan(propose(cluster("a", services), ("low", 0, "a")), 0)
    assert [action.service for action in step.actions] == ["default.high"]


def test_part_of_a_gang_is_not_adopted():
    snapshot = cluster("ab", [service("s", 3, memory=5 * G, gang=True)])
    assert plan(propose(snapshot, ("s", 0, "a"), ("s", 1, "b"), ("s", 2, "b")), 0).actions == []


def test_adoption_keeps_to_dispatch_limits():
    planner = Planner(propose(fragmented_cluster([Pool("default", placed_per_cycle=2)]), *ALL_FIT))
    steps = [planner.step(0), planner.step(0)]
    assert [(len(s.actions), s.has_more_work, s.used_proposals) for s in steps] == [
        (2, True, ()),
        (1, False, ("p",)),
    ]
