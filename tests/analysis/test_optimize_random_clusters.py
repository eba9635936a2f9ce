"""Compares the solver with a search that tries every order, using the independent checker."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from serviced_sched.analysis.optimize import optimize
from tests.support.checker import Checker, Instance
from tests.support.random_clusters import MEANINGS, networked_cluster, random_cluster

MAX_SLOTS = 5


def small_cluster(seed, make):
    """Returns a cluster with little room, no host down, and few enough vacant slots to search."""
    snapshot = make(random.Random(seed))
    for name, each in snapshot.hosts.items():
        memory = (
            each.memory if snapshot.host_assignments[name].assignments else each.memory * 2 // 3
        )
        snapshot.hosts[name] = replace(each, unreachable_since=None, memory=memory)
    left, slots = MAX_SLOTS, []
    for key, each in snapshot.services.items():
        taken = {
            assignment.index for assignment in snapshot.assignments() if assignment.service == key
        }
        free = [index for index in range(10) if index not in taken][: min(left, 2)]
        snapshot.services[key] = replace(each, instances=len(taken) + len(free))
        slots += ((key, index) for index in free)
        left -= len(free)
    return snapshot, slots


def score(snapshot, slots):
    placed = Counter(snapshot.services[key].priority for key, _ in slots)
    return placed[1], placed[0]


def best_by_search(snapshot, slots):
    checker, seen = Checker(snapshot, MEANINGS), set()
    wanted = Counter(key for key, _ in slots)

    def search(done):
        state = frozenset(map(repr, done))
        if state in seen:
            return (0, 0)
        seen.add(state)
        filled = [(each.service, each.index) for each in done]
        sizes = Counter(key for key, _ in filled)
        whole = all(sizes[key] == wanted[key] for key in sizes if snapshot.services[key].gang)
        best = score(snapshot, filled) if whole else (0, 0)
        for key, index in (slot for slot in slots if slot not in filled):
            for place in checker.places(snapshot.services[key], index):
                if best == score(snapshot, slots):
                    return best
                before = list(checker.instances), dict(checker.disks)
                checker.add(place)
                best = max(best, search([*done, place]))
                checker.instances, checker.disks = before
        return best

    return search([])


def compare_with_search(seed, make=random_cluster):
    """Compares the solver with the search, and returns whether the solver proved its answer."""
    snapshot, slots = small_cluster(seed, make)
    result = optimize(snapshot, 0, 20, "fewest-hosts" if seed % 3 == 0 else "strategies")
    checker = Checker(snapshot, MEANINGS)
    assignments = {
        (assignment.service, assignment.index): assignment
        for assignment in result.preview.outcome.assignments()
    }
    for action in result.preview.actions:
        new = Instance.of(assignments[action.service, action.index])
        assert not checker.broken(new)
        checker.add(new)
    placed, best = (result.best.placed[1], result.best.placed[0]), best_by_search(snapshot, slots)
    assert (result.ordinary.placed[1], result.ordinary.placed[0]) <= placed <= best
    assert best <= (result.bounds.get(1, 0), result.bounds.get(0, 0))
    assert result.status != "optimal" or placed == best
    return result.status == "optimal"


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 600), marks=pytest.mark.full)])
def test_it_breaks_no_rule_is_never_worse_and_proves_only_what_is_true(seeds):
    assert sum(map(compare_with_search, seeds)) >= 0.9 * len(seeds)


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 200), marks=pytest.mark.full)])
def test_it_places_the_most_instances_when_few_subnets_are_free(seeds):
    assert all(compare_with_search(seed, networked_cluster) for seed in seeds)
