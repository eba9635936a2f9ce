"""The bounds that say which instances are sure to fit after a loss."""

import random

from serviced_sched.analysis.preview import preview
from serviced_sched.model.service import Affinity, Spread
from serviced_sched.model.task import Port, Task
from serviced_sched.planning.redundancy.bounds import at_risk
from serviced_sched.planning.redundancy.greedy import request_with_room
from serviced_sched.planning.redundancy.losses import simulate_loss
from serviced_sched.planning.state import PlanState
from tests.support.builders import G, cluster, host, service


def test_an_instance_that_is_not_at_risk_fits_however_badly_the_others_are_placed():
    checked = 0
    for seed in range(80):
        draw = random.Random(seed)
        hosts = [
            host(f"h{n}", memory=draw.randint(4, 12) * G, labels={"zone": f"z{n % 3}"})
            for n in range(draw.randint(3, 9))
        ]
        rules = [
            {},
            {},
            {"max_per_host": draw.randint(1, 2)},
            {"strategy": "require-separate"},
            {"tags": ("x",), "anti_affinity": (Affinity(tag="x"),)},
            {"anti_affinity": (Affinity("s0"),)},
            {"spread": (Spread("zone", 1),)},
            {"requires": "zone != z1"},
            {"task": Task(image="a", ports=(Port(80, 80),))},
        ]
        sizes = [
            {"memory": draw.randint(0, 4) * G, "cpu": draw.randint(0, 3) * 1000} for _ in "abcde"
        ]
        services = [
            service(f"s{n}", draw.randint(1, 4), **size, **draw.choice(rules))
            for n, size in enumerate(sizes)
        ]
        state = PlanState(preview(cluster(hosts, services), 0).outcome)
        ledger, table = state.ledger, state.ledger.table
        codes = table.domains(draw.choice(["host", "zone"])).codes
        at_risk_by_loss = at_risk(state, codes)
        for code in set(codes.tolist()):
            with simulate_loss(state, codes == code) as (requests, _):
                for last in (
                    request
                    for request in requests
                    if request.replaces not in at_risk_by_loss.get(code, ())
                ):
                    with ledger.trial() as trial:
                        for request in (
                            n for n in draw.sample(requests, len(requests)) if n is not last
                        ):
                            wanted, room = (
                                request_with_room(ledger, last)[1],
                                request_with_room(ledger, request)[1],
                            )
                            if rows := room.nonzero()[0].tolist():
                                worst = min(rows, key=lambda row: wanted[row] or 2**60)
                                trial.place(request, table.names[worst])
                        assert request_with_room(ledger, last)[1].any(), (seed, last.replaces)
                    checked += 1
    assert checked > 200
