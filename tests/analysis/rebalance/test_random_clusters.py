"""Plans for random clusters, judged by the independent checker and by the real planner."""

import random

import pytest
from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.analysis.rebalance.rebalance import rebalance
from serviced_sched.analysis.rebalance.score import Scorecard, total
from serviced_sched.analysis.rebalance.trial import TrialPlan
from serviced_sched.model.job import Job
from serviced_sched.model.service import Affinity, Spread
from serviced_sched.placement.ledger import Ledger
from tests.support.builders import G, cluster, host, service, unaddressed
from tests.support.checker import Checker, Instance
from tests.support.random_clusters import MEANINGS, networked_cluster, random_cluster


def disturbed(seed):
    """Filled while some hosts were away, and relabelled since, so that there is work to do."""
    draw = random.Random(seed)
    snapshot = random_cluster(draw)
    for key, each in snapshot.services.items():
        if draw.random() < 0.5:
            snapshot.services[key] = replace(each, strategy="balance", gang=False)
        elif draw.random() < 0.2:
            snapshot.services[key] = replace(each, standby=not each.task.volumes)
    away = {n: h for n, h in snapshot.hosts.items() if h.reachable and draw.random() < 0.4}
    snapshot.hosts |= {name: replace(h, unreachable_since=-1) for name, h in away.items()}
    snapshot = preview(snapshot, 0).outcome
    snapshot.hosts |= away
    for name, each in snapshot.hosts.items():
        if draw.random() < 0.2:
            snapshot.hosts[name] = replace(each, labels=each.labels | {"zone": "z2"}, cpu=3000)
    return preview(snapshot, 0).outcome


def crowded(seed):
    """Nearly full, so that the order of moves matters."""
    draw = random.Random(seed)
    hosts = [host(name, memory=draw.choice([8, 12]) * G) for name in "abcde"]
    free, services, placed = {each.name: each.memory for each in hosts}, [], {}
    for number in range(draw.randint(8, 20)):
        new = service(f"s{number}", memory=draw.randint(1, 5) * G, cpu=draw.choice([0, 300, 700]))
        if fitting := [name for name in free if free[name] >= new.memory]:
            services.append(new)
            placed[new.name] = fitting[:1]
            free[fitting[0]] -= new.memory
    return cluster(hosts, services, placed)


def entangled(seed):
    """Services that are large enough for their instances to be judged as likes."""
    draw = random.Random(seed)
    hosts = [host(f"h{n}", labels={"zone": f"z{draw.randrange(3)}"}) for n in range(9)]
    hosts[0] = replace(hosts[0], burst=draw.random() < 0.3)

    def terms():
        chosen = draw.sample("xyz", draw.choice([0, 0, 1]))
        per, soft = draw.choice(["host", "zone"]), draw.random() < 0.8
        return tuple(Affinity(name, per=per, soft=soft) for name in chosen)

    levels = Spread("zone", draw.choice([None, 2])), Spread("host")
    services = [
        service(
            name,
            10,
            spread=levels[: draw.randrange(3)],
            affinity=terms(),
            anti_affinity=terms(),
            requires=draw.choice(["", "name != h1"]),
            burst=draw.random() < 0.5,
        )
        for name in "xyz"
    ]
    return cluster(hosts, services, {s: [h.name for h in draw.choices(hosts, k=10)] for s in "xyz"})


def carried_out(snapshot, plan):
    """By the leader, with nothing new to place, as that would compete for the room."""
    snapshot = snapshot.fork()
    for key, each in snapshot.services.items():
        count = sum(
            c.service == key and c.is_active and not snapshot.is_lost(c.host)
            for c in snapshot.assignments()
        )
        snapshot.services[key] = replace(each, instances=count)
    job = snapshot.jobs["1"] = Job("rebalance", "1", moves=plan.moves)
    outcome = preview(snapshot, 0).outcome
    return outcome, outcome.status(job)


def faults(before, **options):
    plan = rebalance(before, 0, **options)
    if not plan.moves:
        return
    after, status = carried_out(before, plan)
    if status.state != "done":
        yield "not carried out", status.message
        return
    if len({(move.service, move.index) for move in plan.moves}) < len(plan.moves):
        yield "moved twice"
    if not options.get("consolidate") and plan.gain <= 0:
        yield "no gain"
    if total(Scorecard(Ledger(after)).terms()) != pytest.approx(total(plan.after)):
        yield "another score than promised"
    if again := rebalance(after, 0, **options).moves:
        yield "restless", again
    if any(each.standby for each in before.services.values()):
        return  # the checker knows no standbys
    checker = Checker(before, MEANINGS)
    for move in plan.moves:
        slot = move.service, move.index
        checker.instances = [each for each in checker.instances if each[:2] != slot]
        new = next(Instance.of(c) for c in after.assignments() if (c.service, c.index) == slot)
        # An instance may leave one burst host for another while an ordinary one would suit it less.
        yield from ((rule, move) for rule in checker.broken(new) - {"burst"})
        checker.add(new)


SEEDS = [[*range(25), 371], pytest.param(range(25, 500), marks=pytest.mark.full)]


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("consolidate", [False, True])
def test_a_plan_obeys_every_rule_is_carried_out_and_leaves_nothing_to_do(seeds, consolidate):
    found = [(s, f) for s in seeds for f in faults(disturbed(s), consolidate=consolidate)]
    assert found == []


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 150), marks=pytest.mark.full)])
def test_every_step_fits_on_crowded_hosts(seeds):
    assert [(seed, fault) for seed in seeds for fault in faults(crowded(seed))] == []


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 300), marks=pytest.mark.full)])
@pytest.mark.parametrize("make", [disturbed, entangled])
def test_the_running_score_equals_one_worked_out_afresh(make, seeds):
    made = 0
    for seed in seeds:
        draw, draft = random.Random(seed), TrialPlan(make(seed), 0, None, ())
        first = draft.card.terms()
        for slot in draw.choices(list(draft.assignments), k=12) if draft.assignments else ():
            if draft.move(slot, draw.choice(draft.table.names)):
                made += 1
                fresh = Scorecard(draft.ledger).terms()
                assert draft.card.terms() == fresh, seed
                assert draft.card.value == pytest.approx(total(fresh), abs=1e-6)
        steps, last = list(draft.steps), draft.card.terms()
        draft.undo()
        assert draft.card.terms() == Scorecard(draft.ledger).terms() == first
        draft.restore(steps)
        assert draft.card.terms() == Scorecard(draft.ledger).terms() == last
    assert made > 0.75 * len(seeds)


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 200), marks=pytest.mark.full)])
@pytest.mark.parametrize("consolidate", [False, True])
def test_every_move_has_an_address_when_they_are_short(seeds, consolidate):
    moved = 0
    for seed in seeds:
        before = preview(networked_cluster(random.Random(seed)), 0).outcome
        if (plan := rebalance(before, 0, consolidate=consolidate)).moves:
            after, status = carried_out(before, plan)
            assert status.state == "done", (seed, status.message)
            assert unaddressed(after) == [], seed
            moved += 1
    assert moved
