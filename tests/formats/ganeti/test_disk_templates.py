"""An instance's disk template decides where it can restart, and what a move of it copies."""

import os
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from serviced_sched.analysis.redundancy_check import check
from serviced_sched.cli.offline import SnapshotFile
from serviced_sched.formats.load import load_snapshot
from serviced_sched.model.job import Job
from serviced_sched.operations.moves import plan_drain
from serviced_sched.operations.plan import edits_report

FAULTS = Path(__file__).parents[2] / "data/faults"
SAMPLES = os.environ.get("GANETI_SAMPLES")
MIB = 1024**2


@pytest.fixture
def save(tmp_path):
    def save(free_disks, instances):
        """Each node has 64G of memory, and the free disk in MiB that is given for its name."""
        rows = [each.split("|") for each in instances]
        used = {n: sum(int(row[1]) for row in rows if row[6] == n) for n in free_disks}
        nodes = [
            f"{name}|65536|0|{65536 - used[name]}|900000|{free}|64|N|u|99"
            for name, free in free_disks.items()
        ]
        path = tmp_path / "cluster.data"
        path.write_text("\n".join(["g|u|preferred||", "", *nodes, "", *instances, "", ""]))
        return path

    return save


def vm(name, disk, template="plain", nodes="a|", status="running", memory=1024, rest=""):
    return f"{name}|{memory}|{disk}|1|{status}|Y|{nodes}|{template}|{rest}"


def drain(path, node="a"):
    return SnapshotFile(path).drain(node, ignore_soft=False, move_data=True, bandwidth=0)


def copies(plan):
    return [(row["volumes"], row["to"], row["bytes"] // MIB) for row in plan["data"]]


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


@pytest.mark.parametrize("template", ["plain", "file", "drbd"])
@pytest.mark.parametrize("status", ["running", "ADMIN_down"])
def test_a_drain_copies_a_local_disk_to_a_node_that_has_room(save, template, status):
    instances = [vm("db", 5000, template, status=status)]
    plan = drain(save({"a": 0, "b": 4999, "c": 5000}, instances))
    assert (copies(plan), plan["blocked"]) == ([(["db/0"], "c", 5000)], [])
    [blocked] = drain(save({"a": 0, "b": 4999}, instances))["blocked"]
    assert "b lacks 1M of the 4.88G for volume db" in blocked["reason"]


def test_the_disks_of_a_drain_share_their_targets_space(save):
    plan = drain(save({"a": 0, "b": 9999}, [vm("x", 5000), vm("y", 5000)]))
    assert (len(plan["data"]), len(plan["blocked"])) == (1, 1)


@pytest.mark.parametrize("template", ["sharedfile", "rbd", "diskless"])
def test_a_disk_that_is_not_local_is_neither_copied_nor_counted(save, template):
    plan = drain(save({"a": 0, "b": 0}, [vm("x", 5000, template), vm("y", 1, nodes="b|")]))
    assert ([move["to"] for move in plan["moves"]], plan["data"]) == (["b"], [])


@pytest.mark.parametrize(
    ("other", "fit"),
    [
        (vm("y", 3000, nodes="b|"), 4),
        (vm("y", 3000, nodes="b|", status="ADMIN_down"), 4),
        (vm("y", 3000, "drbd", nodes="a|b"), 4),
        (vm("y", 3000, nodes="b|", rest="|1|-|Y"), 1),
    ],
)
def test_the_reported_free_disk_counts_every_disk_but_a_forthcoming_one(save, other, fit):
    path = save({"a": 999, "b": 4000}, [vm("x", 1000), other])
    result = SnapshotFile(path).capacity("x")
    assert (result["fit"], result["limits"]) == (fit, [{"rule": "storage", "hosts": 2}])


def test_rebalancing_copies_a_local_disk_only_if_asked_to(save):
    file = SnapshotFile(save({"a": 0, "b": 9000}, [vm("x", 2000), vm("y", 1000)]))
    options = {"max_moves": None, "consolidate": False, "pool": None, "bandwidth": 0}
    assert file.rebalance(move_data=False, **options)["moves"] == []
    assert copies(file.rebalance(move_data=True, **options)) == [(["y/0"], "b", 1000)]


def test_very_many_sizes_of_disk_space_are_rounded_down_with_a_warning(save):
    free = {"a": 0} | {f"n{number}": 1001 + number for number in range(300)}
    snapshot, _, [warning] = load_snapshot(save(free, [vm("x", 1000)]))
    assert warning.endswith("rounded down to a multiple of 2M")
    for name, size in list(free.items())[1:]:
        store = snapshot.datastores[snapshot.hosts[name].labels["local_disks"]]
        assert 0 <= size - store.size // MIB < 2


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("hspace"), reason="needs Ganeti's htools")
def test_capacity_counts_as_many_plain_instances_as_hspace(save):
    """No size divides a node's space, since Ganeti refuses an exact fit."""
    limits = set()
    for seed in range(20):
        draw = random.Random(seed)
        memory, disk = draw.choice([3000, 7000, 11000]), draw.choice([10, 30, 70]) * 1000
        free = {name: draw.randrange(400) * 1000 + 1 for name in "abcde"}
        others = [
            vm(f"i{n}", 20000, draw.choice(["plain", "file", "ext"]), f"{draw.choice('abcde')}|")
            for n in range(12)
        ]
        path = save(free, [vm("x", disk, memory=memory), *others])
        command = ["hspace", "-t", path, "--disk-template=plain", "--machine-readable"]
        command += [f"--standard-alloc={disk}m,{memory}m,1", "--no-capacity-checks"]
        out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        result = SnapshotFile(path).capacity("x")
        assert result["fit"] == int(re.search(r"HTS_ALLOC_INSTANCES=(\d+)", out)[1]), seed
        limits.update(each["rule"] for each in result["limits"])
    assert limits == {"memory", "storage"}


def test_a_drbd_instance_drains_to_its_secondary():
    [move] = plan_drain(
        load_snapshot(FAULTS / "ganeti-full-secondary.data")[0], Job("drain", host="beta"), 0
    ).moves
    assert (move.service, move.host) == ("default.vm2", "gamma")


@pytest.mark.parametrize("status", ["running", "ADMIN_down"])
@pytest.mark.parametrize("nodes", ["a|b", "b|a"])
def test_a_drain_rebuilds_a_secondary_on_a_node_that_has_room(save, nodes, status):
    instances = [vm("db", 5000, "drbd", nodes, status)]
    path = save({"a": 9000, "b": 9000, "c": 4999, "d": 5000}, instances)
    plan = drain(path)
    assert (copies(plan), plan["blocked"]) == ([(["db/0"], "d", 5000)], [])
    assert (plan["data"][0]["from"], plan["data"][0]["pause"]) == ("b", 0)
    assert [move["to"] for move in plan["moves"]] == ["b"] * ((nodes, status) == ("a|b", "running"))
    [blocked] = drain(save({"a": 9000, "b": 9000, "c": 4999}, instances))["blocked"]
    assert "c lacks 1M of the 4.88G for volume db" in blocked["reason"]


def test_new_secondaries_and_moved_disks_share_their_targets_space(save):
    instances = [vm("x", 5000), *(vm(name, 5000, "drbd", "b|a") for name in "yz")]
    for free, copied in ((14999, 2), (15000, 3)):
        plan = drain(save({"a": 0, "b": 0, "c": free}, instances))
        assert (len(plan["data"]), len(plan["blocked"])) == (copied, 3 - copied)


@pytest.mark.parametrize(("second_primary", "blocked"), [("b", ["z"]), ("c", [])])
def test_new_secondaries_need_memory_for_one_primary_node_at_a_time(save, second_primary, blocked):
    instances = [
        vm("filler", 1, nodes="d|", memory=45000),
        vm("y", 1, "drbd", "b|a", memory=20000),
        vm("z", 1, "drbd", f"{second_primary}|a", memory=20000),
    ]
    plan = drain(save({"a": 0, "b": 0, "c": 0, "d": 9}, instances))
    assert [row["service"] for row in plan["blocked"]] == blocked


def test_a_secondary_stays_if_no_data_may_move_or_its_primary_is_offline(save):
    path = save({"a": 9, "b": 9, "c": 9}, [vm("db", 1, "drbd", "b|a", "ADMIN_down")])
    path.write_text(re.sub(r"(?m)^(b\|.*)\|N\|", r"\1|Y|", path.read_text()))
    [blocked] = drain(path)["blocked"]
    assert blocked["reason"] == "b has the other copy of its disk, and is lost"

    file = SnapshotFile(save({"a": 9, "b": 9, "c": 9}, [vm("db", 1, "drbd", "b|a")]))
    plan = file.drain("a", ignore_soft=False, move_data=False, bandwidth=0)
    assert (plan["data"], len(plan["blocked"])) == ([], 1)


@pytest.mark.parametrize(
    ("others", "fit"), [([], 3), ([vm("y", 1000, "drbd", "c|d", rest="|1|-|Y")], 2)]
)
def test_capacity_counts_a_mirrored_disk_on_both_nodes_of_any_pair(save, others, fit):
    path = save({"a": 0, "b": 999, "c": 3000, "d": 9000}, [vm("x", 1000, "drbd", "a|b"), *others])
    result = SnapshotFile(path).capacity("x")
    assert (result["service"], result["fit"], result["fit_redundant"]) == ("default.x", fit, fit)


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
