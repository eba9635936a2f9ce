"""Checks plans for random clusters with the independent checker and with the real planner."""

import random
from itertools import product

import pytest
from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.analysis.rebalance.rebalance import WantedMove, check_moves, rebalance
from serviced_sched.analysis.rebalance.score import Scorecard, total_score
from serviced_sched.analysis.rebalance.trial_plan import TrialPlan
from serviced_sched.model.job import Job
from serviced_sched.model.service import Affinity, Spread
from serviced_sched.model.storage import Datastore, MeasuredVolume
from serviced_sched.model.task import Task, Volume
from serviced_sched.placement.ledger import Ledger
from tests.support.builders import G, cluster, host, service, unaddressed
from tests.support.checker import Checker, Instance
from tests.support.moving_data import with_sizes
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


def cluster_with_data(seed):
    """Returns a lopsided cluster with shared and own volumes, disks, and little free space."""
    draw = random.Random(seed)
    hosts = [host(name, memory=draw.choice([8, 12, 16]) * G) for name in "abcde"]

    def mounts(name):
        shared = (Volume("volume", v, f"/{v}") for v in ("one", "two") if draw.random() < 0.15)
        own = Volume("volume", name, "/own", per_instance=True)
        return (*shared, *draw.choice([(), (own,), (own,), (replace(own, size=2 * G),)]))

    names = [f"s{number}" for number in range(draw.randint(4, 9))]
    services = [
        service(
            name,
            draw.choice([1, 1, 2, 3]),
            Task(image=name, volumes=mounts(name)),
            memory=draw.randint(1, 3) * G,
            cpu=draw.choice([0, 300, 700]),
            strategy=draw.choice(["balance"] * 5 + ["prefer-separate", "pack"]),
            requires=draw.choice([""] * 4 + ["name != d"]),
            min_available=draw.choice([0, 0, 0, 1]),
            affinity=(Affinity("s0"),) if name != "s0" and draw.random() < 0.15 else (),
        )
        for name in names
    ]
    snapshot = cluster(hosts[: draw.randint(2, 4)], services)
    snapshot.datastores["ssd"] = Datastore("ssd", "/ssd", draw.choice([6, 8, 20]) * G)
    snapshot = preview(snapshot, 0).outcome
    snapshot.hosts = {each.name: each for each in hosts}
    if draw.random() < 0.3:
        snapshot.hosts["a"] = replace(hosts[0], memory=4 * G)
    sizes = {name: draw.choice([0, 1, 1, 2, 5, 300]) * G for name in (*names, "one", "two")}
    free = {each.name: draw.choice([3, 8, 1000]) * G for each in hosts}
    return with_sizes(snapshot, sizes, **free)


def carry_out(snapshot, plan, move_data=False):
    """Lets the planner make the moves, with no vacant slot that could compete for the room."""
    snapshot = snapshot.fork()
    for key, each in snapshot.services.items():
        count = sum(
            c.service == key and c.is_active and not snapshot.is_lost(c.host)
            for c in snapshot.assignments()
        )
        snapshot.services[key] = replace(each, instances=count)
    job = snapshot.jobs["1"] = Job("rebalance", "1", moves=plan.moves, move_data=move_data)
    outcome = preview(snapshot, 0).outcome
    return outcome, outcome.status(job)


def measure_moved_data(before, after):
    sizes = {v: size for name in before.hosts for v, size in before.measured_sizes(name).items()}
    for name, document in after.host_assignments.items():
        own = tuple(MeasuredVolume(r.id, sizes[r.id]) for r in document.volumes if r.id in sizes)
        report = after.reports[name]
        after.reports[name] = replace(report, storage=replace(report.storage, sizes=own))


def count_broken(terms):
    return sum(term.amount for term in terms if term.kind == "rule")


def find_problems(before, **options):
    """Yields everything that is wrong with the plan for this cluster."""
    plan, move_data = rebalance(before, 0, **options), options.get("move_data", False)
    if not plan.moves:
        return
    shown = [WantedMove(move.service, move.index, move.source, move.target) for move in plan.moves]
    if check_moves(before, 0, shown, move_data=move_data).moves != plan.moves:
        yield "its own moves are not accepted as they are"
    after, status = carry_out(before, plan, move_data)
    if status.state != "done":
        yield "not carried out", status.message
        return
    if len({(move.service, move.index) for move in plan.moves}) < len(plan.moves):
        yield "moved twice"
    if not options.get("consolidate") and plan.gain <= 0:
        yield "no gain"
    if total_score(Scorecard(Ledger(after)).terms()) != pytest.approx(total_score(plan.after)):
        yield "the score is not the predicted one"
    for copy in plan.copies:
        left = (r for r in after.host_assignments[copy.previous_host].volumes if r.moved_to)
        if not {(r.id.live, r.moved_to) for r in left} >= {(v, copy.host) for v in copy.volumes}:
            yield "its data was not copied", copy
    if plan.copies:  # The new hosts measure the data before a second run.
        measure_moved_data(before, after)
    if again := rebalance(after, 0, **options).moves:
        yield "a second run moves more", again
    if move_data:
        if count_broken(plan.after) > count_broken(plan.before):
            yield "more rules are broken"
        return  # The checker keeps every instance with its disks.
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


def data_of(trial):
    reports = trial.state.snapshot.reports
    return list(trial.ledger.volumes.all()), {name: each.storage for name, each in reports.items()}


SEEDS = [[*range(25), 371], pytest.param(range(25, 500), marks=pytest.mark.full)]


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("consolidate", [False, True])
def test_a_plan_obeys_every_rule_is_carried_out_and_leaves_nothing_to_do(seeds, consolidate):
    found = [
        (s, f) for s in seeds for f in find_problems(unbalanced_cluster(s), consolidate=consolidate)
    ]
    assert found == []


def rules_with_data(seed):
    return with_sizes(unbalanced_cluster(seed), {"data": G, "log": 2 * G})


@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 60), marks=pytest.mark.full)])
@pytest.mark.parametrize("consolidate", [False, True])
@pytest.mark.parametrize("make", [cluster_with_data, rules_with_data])
def test_a_plan_that_moves_data_is_carried_out_and_leaves_nothing_to_do(make, consolidate, seeds):
    options = {"consolidate": consolidate, "move_data": True}
    assert [(s, found) for s in seeds for found in find_problems(make(s), **options)] == []


@pytest.mark.full
def test_groups_keep_to_the_limit_on_moves():
    copies = 0
    for seed, consolidate in product(range(60), (False, True)):
        limit = 1 + seed % 4
        plan = rebalance(cluster_with_data(seed), 0, limit, consolidate=consolidate, move_data=True)
        assert len(plan.moves) <= limit, seed
        copies += len(plan.copies)
    assert copies


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 150), marks=pytest.mark.full)])
def test_every_step_fits_on_crowded_hosts(seeds):
    assert [
        (seed, problem) for seed in seeds for problem in find_problems(crowded_cluster(seed))
    ] == []


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 300), marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "make",
    [
        unbalanced_cluster,
        cluster_with_affinities,
        pytest.param(cluster_with_data, marks=pytest.mark.full),
    ],
)
def test_the_updated_score_equals_a_newly_computed_one(make, seeds):
    made = 0
    for seed in seeds:
        draw = random.Random(seed)
        trial = TrialPlan(make(seed), 0, None, (), move_data=make is cluster_with_data)
        first, first_data = trial.scorecard.terms(), data_of(trial)
        slots = draw.choices(list(trial.assignments), k=12) if trial.assignments else []
        for slot in slots:
            if trial.move(slot, draw.choice(trial.table.names)):
                made += 1
                fresh = Scorecard(trial.ledger).terms()
                assert trial.scorecard.terms() == fresh, seed
                assert trial.scorecard.value == pytest.approx(total_score(fresh), abs=1e-6)
        steps, last, last_data = list(trial.steps), trial.scorecard.terms(), data_of(trial)
        trial.undo()
        assert trial.scorecard.terms() == Scorecard(trial.ledger).terms() == first
        assert data_of(trial) == first_data
        trial.restore(steps)
        assert trial.scorecard.terms() == Scorecard(trial.ledger).terms() == last
        assert data_of(trial) == last_data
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
