from random import Random

import numpy as np
import pytest

from serviced_sched.analysis.preview import preview
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.rules.capacity import MemoryRule
from serviced_sched.placement.rules.eligibility import PoolRule
from tests.support.builders import G, cluster, service
from tests.support.random_clusters import granted_cluster


def answers(ledger):
    requests = [PlacementRequest(ledger.service(key)) for key in ledger.snapshot.services]
    return (
        [ledger.room(request).tolist() for request in requests],
        [ledger.quotas.room(request) for request in requests],
        [ledger.assignments_on(name) for name in ledger.table.names],
        [column.tolist() for column in (ledger.table.free_memory, ledger.table.is_open)],
        (ledger.table.lost.tolist(), ledger.vacated is None, len(ledger.rules)),
    )


def change_at_random(ledger, trial, draw):
    name, key = draw.choice(ledger.table.names), draw.choice(list(ledger.snapshot.services))
    only = ledger.table.only(name)
    changes = [
        lambda: trial.place(PlacementRequest(ledger.service(key)), name),
        lambda: trial.remove(ledger.assignments_on(name)[:2]),
        lambda: trial.restrict(~only),
        lambda: trial.stay_on(name),
        lambda: trial.empty_hosts(only),
        lambda: trial.lose_hosts(only),
        lambda: trial.hold_standby_room_for(name),
        trial.lift_restrictions,
    ]
    for change in [changes[0], *draw.choices(changes, k=6), changes[2]]:
        change()


@pytest.mark.parametrize("seed", range(20))
def test_nested_trials_undo_all_their_changes_even_after_an_error(seed):
    draw = Random(seed)
    ledger = Ledger(preview(granted_cluster(draw), 0).outcome)
    before = answers(ledger)
    with ledger.trial() as outer:
        change_at_random(ledger, outer, draw)
        between = answers(ledger)
        assert between != before
        with pytest.raises(ZeroDivisionError), ledger.trial() as inner:  # noqa: PT012
            change_at_random(ledger, inner, draw)
            raise ZeroDivisionError
        assert answers(ledger) == between
    assert answers(ledger) == before


def test_a_trial_can_be_used_again_after_it_has_been_undone():
    ledger = Ledger(cluster("a", [web := service("web", memory=G)]))
    trial, before = ledger.trial(), answers(ledger)
    for _ in range(2):
        with trial:
            trial.place(PlacementRequest(web), "a")
            assert answers(ledger) != before
        assert answers(ledger) == before


def test_a_ledger_obeys_only_the_rules_that_it_is_given():
    snapshot = cluster("a", [web := service("web", memory=9 * G)])
    assert np.all(Ledger(snapshot, [PoolRule]).room(PlacementRequest(web)))
    assert not np.any(Ledger(snapshot, [PoolRule, MemoryRule]).room(PlacementRequest(web)))
