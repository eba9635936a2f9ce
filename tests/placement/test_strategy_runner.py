"""Ranking the hosts once for a batch picks the same hosts as ranking them for each instance."""

from random import Random

import numpy as np
import pytest

from serviced_sched.model.service import Spread
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.select import choose
from serviced_sched.placement.strategy_runner import _lowest_positions
from tests.support.builders import G, cluster, host, service


@pytest.mark.parametrize("seed", range(5))
def test_a_partial_sort_matches_the_start_of_a_full_sort(seed):
    draw = np.random.default_rng(seed)
    for size in (1, 2, 7, 40):
        for values in ([0], [0, 1, 2], [0.5, -np.inf, np.inf, np.nan], range(100)):
            ranks = [draw.choice(values, size) for _ in range(3)]
            whole = np.lexsort(ranks[::-1]).tolist()
            for most in (1, 2, size // 2 + 1, size, size + 3):
                assert _lowest_positions(ranks, size, most).tolist() == whole[:most]


@pytest.mark.parametrize("spread", [(), (Spread("zone"),)], ids=["steady", "spread"])
@pytest.mark.parametrize("strategy", ["balance", "pack", "prefer-separate", "require-separate"])
def test_a_batch_goes_where_its_instances_would_go_one_at_a_time(strategy, spread):
    draw = Random(strategy)
    hosts = [
        host(f"h{n}", memory=draw.choice([2, 4, 16]) * G, labels={"zone": draw.choice("abc")})
        for n in range(24)
    ]
    ledger = Ledger(cluster(hosts, [service("web", cpu=500, strategy=strategy, spread=spread)]))
    web, one_by_one = PlacementRequest(ledger.service("default.web")), []
    batch = choose(ledger, web, 70).hosts
    with ledger.trial() as trial:
        while len(one_by_one) < 70 and (found := choose(ledger, web, 1).hosts):
            one_by_one += found
            trial.place(web, found[0])
    assert len(batch) >= len(hosts)
    assert batch == one_by_one
