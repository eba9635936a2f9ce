"""An instance's disk template decides where it can restart."""

import os
import random
from pathlib import Path

import pytest

from serviced_sched.analysis.redundancy_check import check
from serviced_sched.formats.load import load_snapshot
from serviced_sched.model.job import Job
from serviced_sched.operations.moves import plan_drain
from serviced_sched.operations.plan import edits_report

FAULTS = Path(__file__).parents[2] / "data/faults"
SAMPLES = os.environ.get("GANETI_SAMPLES")


def unplaced_by_lost_host(snapshot):
    return {f.lose: f.unplaced for f in check(snapshot, 0, "host", 30).failures}


@pytest.mark.parametrize(
    ("name", "node"), [("ganeti-plain.data", "n0"), ("ganeti-full-secondary.data", "alpha")]
)
def test_an_instance_neither_restarts_nor_drains_to_a_node_without_its_disk(name, node):
    snapshot = load_snapshot(FAULTS / name)[0]
    assert unplaced_by_lost_host(snapshot) == {node: 1}
    drain = plan_drain(snapshot, Job("drain", host=node), 0)
    assert (drain.moves, len(drain.blocked)) == ([], 1)


def test_a_drbd_instance_drains_to_its_secondary():
    [move] = plan_drain(
        load_snapshot(FAULTS / "ganeti-full-secondary.data")[0], Job("drain", host="beta"), 0
    ).moves
    assert (move.service, move.host) == ("default.vm2", "gamma")


@pytest.mark.skipif(not SAMPLES, reason="set GANETI_SAMPLES to the folder of Ganeti's htools tests")
def test_ganetis_own_example_fails_on_the_four_nodes_that_hcheck_counts():
    snapshot = load_snapshot(Path(SAMPLES) / "n1-failure.data")[0]
    assert list(unplaced_by_lost_host(snapshot)) == [f"node-01-00{n}" for n in "1234"]


def test_losing_a_node_fails_exactly_when_a_secondary_lacks_memory(tmp_path):
    outcomes = set()
    for seed in range(25):
        draw, names = random.Random(seed), "abcd"
        pairs = [(*draw.sample(names, 2), draw.randint(1, 3)) for _ in range(5)]
        used = {n: sum(size for first, _, size in pairs if first == n) for n in names}
        free = {n: draw.randint(1, 6) for n in names}
        nodes = [f"{n}|{used[n] + free[n]}|0|{free[n]}|9|9|8|N|u" for n in names]
        rows = [f"i{n}|{s}|1|1|running|Y|{a}|{b}|drbd|" for n, (a, b, s) in enumerate(pairs)]
        path = tmp_path / "cluster.data"
        path.write_text("\n".join(["g|u|preferred||", "", *nodes, "", *rows]))
        snapshot = load_snapshot(path)[0]
        expected = {
            first
            for first, second, _ in pairs
            if sum(size for *nodes, size in pairs if nodes == [first, second]) > free[second]
        }
        assert unplaced_by_lost_host(snapshot).keys() == expected, seed
        for name in names:
            pending = edits_report(snapshot, [], 0, without=[name])["pending"]
            assert bool(pending) == (name in expected), (seed, name)
        outcomes.add(bool(expected))
    assert outcomes == {True, False}
