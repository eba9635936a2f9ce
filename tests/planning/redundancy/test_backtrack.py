"""The exhaustive search for the hosts of one loss's instances."""

import pytest

from serviced_sched.planning.redundancy.backtrack import WorkLimit, decide
from serviced_sched.planning.redundancy.greedy import Arrangement
from serviced_sched.planning.redundancy.losses import simulate_loss
from serviced_sched.planning.state import PlanState
from tests.support.builders import cluster, service


@pytest.mark.parametrize(("work", "left"), [(9999, 0), (3500, 1200)])
def test_a_search_can_exceed_the_recursion_limit_and_restores_the_ledger(work, left):
    state = PlanState(cluster("ab", [service("web", 1200, cpu=0, memory=0)], {"web": "a" * 1200}))
    table = state.ledger.table
    with simulate_loss(state, table.instances > 0) as (requests, _):
        found = decide(state.ledger, requests, Arrangement([], requests), WorkLimit(work))
    assert (len(found.unplaced), found.is_decided) == (left, not left)
    assert table.instances.tolist() == [1200, 0]
