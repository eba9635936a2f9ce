"""Checks plans for random clusters with the independent checker and with the real planner."""

import random

import pytest
from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.analysis.rebalance.rebalance import WantedMove, check_moves, rebalance
from serviced_sched.analysis.rebalance.score import Scorecard, total_score
from serviced_sched.analysis.rebalance.trial_plan import TrialPlan
from serviced_sched.model.job import Job
from serviced_sched.model.service import Affinity, Spread
from serviced_sched.placement.ledger import Ledger
from tests.support.builders import G, cluster, host, service, unaddressed
from tests.support.checker import Checker, Instance
from tests.support.random_clusters import MEANINGS, networked_cluster, random_cluster


def unbalanced_cluster(seed):
    """Returns a cluster that needs moves: some hosts were down as it filled, or changed since."""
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


def crowded_cluster(seed):
    """Returns a cluster that is nearly full, so that the order of moves matters."""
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


def cluster_with_affinities(seed):
    """Returns related services that are large enough for the score to group their instances."""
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


def carry_out(snapshot, plan):
    """Lets the planner make the moves, with no vacant slot that could compete for the room."""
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


def find_problems(before, **options):
    """Yields everything that is wrong with the plan for this cluster."""
    plan = rebalance(before, 0, **options)
    if not plan.moves:
        return
    shown = [WantedMove(move.service, move.index, move.source, move.target) for move in plan.moves]
    if check_moves(before, 0, shown).moves != plan.moves:
        yield "its own moves are not accepted as they are"
    after, status = carry_out(before, plan)
    if status.state != "done":
        yield "not carried out", status.message
        return
    if len({(move.service, move.index) for move in plan.moves}) < len(plan.moves):
        yield "moved twice"
    if not options.get("consolidate") and plan.gain <= 0:
        yield "no gain"
    if total_score(Scorecard(Ledger(after)).terms()) != pytest.approx(total_score(plan.after)):
        yield "the score is not the predicted one"
    if again := rebalance(after, 0, **options).moves:
        yield "a second run moves more", again
    if any(each.standby for each in before.services.values()):
        return  # The checker does not know about standbys.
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
    found = [
        (s, f) for s in seeds for f in find_problems(unbalanced_cluster(s), consolidate=consolidate)
    ]
    assert found == []


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 150), marks=pytest.mark.full)])
def test_every_step_fits_on_crowded_hosts(seeds):
    assert [
        (seed, problem) for seed in seeds for problem in find_problems(crowded_cluster(seed))
    ] == []


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 300), marks=pytest.mark.full)])
@pytest.mark.parametrize("make", [unbalanced_cluster, cluster_with_affinities])
def test_the_updated_score_equals_a_newly_computed_one(make, seeds):
    made = 0
    for seed in seeds:
        draw, trial = random.Random(seed), TrialPlan(make(seed), 0, None, ())
        first = trial.scorecard.terms()
        slots = draw.choices(list(trial.assignments), k=12) if trial.assignments else []
        for slot in slots:
            if trial.move(slot, draw.choice(trial.table.names)):
                made += 1
                fresh = Scorecard(trial.ledger).terms()
                assert trial.scorecard.terms() == fresh, seed
                assert trial.scorecard.value == pytest.approx(total_score(fresh), abs=1e-6)
        steps, last = list(trial.steps), trial.scorecard.terms()
        trial.undo()
        assert trial.scorecard.terms() == Scorecard(trial.ledger).terms() == first
        trial.restore(steps)
        assert trial.scorecard.terms() == Scorecard(trial.ledger).terms() == last
    assert made > 0.75 * len(seeds)


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 200), marks=pytest.mark.full)])
@pytest.mark.parametrize("consolidate", [False, True])
def test_every_moved_instance_has_an_address_when_few_are_free(seeds, consolidate):
    moved = 0
    for seed in seeds:
        before = preview(networked_cluster(random.Random(seed)), 0).outcome
        if (plan := rebalance(before, 0, consolidate=consolidate)).moves:
            after, status = carry_out(before, plan)
            assert status.state == "done", (seed, status.message)
            assert unaddressed(after) == [], seed
            moved += 1
    assert moved
