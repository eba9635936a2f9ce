"""`score`, `rebalance`, `check` and the solver count estimates."""

from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.analysis.rebalance.rebalance import rebalance
from serviced_sched.formats.load import load_snapshot
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.host import Pool, Size
from serviced_sched.model.service import Spread
from serviced_sched.model.task import Task
from serviced_sched.operations.plan import Optimize
from serviced_sched.operations.rebalance import score_report
from serviced_sched.operations.redundancy import check_report
from tests.support.builders import G, cluster, host, service, where
from tests.support.local import Machine
from tests.support.operations import plan_report

FAULTS = Path(__file__).parents[1] / "data/faults"


def web(instances, limits=None, **fields):
    return service("web", instances, Task(image="web", limits=limits), memory=0, **fields)


def after_rebalance(snapshot, **options):
    hosts = where(snapshot, "web")
    moves = rebalance(snapshot, 0, **options).moves
    hosts |= {move.index: move.target for move in moves if move.service == "default.web"}
    return Counter(hosts.values())


def test_nine_of_ten_instances_on_one_host_is_no_perfect_score():
    snapshot = cluster("ab", [web(10)], {"web": "aaaaaaaaab"})
    assert score_report(snapshot)["score"] == pytest.approx(4 * (0.1 / 8 + 0.125 / 8))
    assert after_rebalance(snapshot) == {"a": 5, "b": 5}
    assert score_report(cluster("ab", [web(10)], {"web": "ab" * 5}))["score"] == 0


def test_measured_use_decides_what_is_even():
    snapshot = cluster("ab", [web(4), service("hog", memory=0)], {"web": "aabb", "hog": "a"})
    assert after_rebalance(snapshot) == {"a": 2, "b": 2}
    snapshot.estimates["default.hog"] = Size(2000, 2 * G)
    redefined = replace(snapshot.services["default.hog"], movable=False)
    snapshot.services["default.hog"] = redefined
    assert after_rebalance(snapshot) == {"b": 4}


@pytest.mark.parametrize("strategy", ["balance", "prefer-separate"])
def test_a_rebalance_does_not_undo_what_kept_off_the_busy_and_the_full_host(strategy):
    snapshot = load_snapshot(FAULTS / "unreserved.yaml")[0]
    snapshot.services["default.web"] = replace(snapshot.services["default.web"], strategy=strategy)
    assert not rebalance(preview(snapshot, 0).outcome, 0).moves


def test_a_pool_that_estimates_overfill_is_still_evened_out():
    snapshot = cluster("ab", [web(8, Size(memory=4 * G))], {"web": "a" * 8})
    assert after_rebalance(snapshot) == {"a": 4, "b": 4}


def test_consolidating_stops_where_estimates_fill_the_hosts():
    snapshot = cluster("abcd", [web(4)], {"web": "abcd"})
    assert list(after_rebalance(snapshot, consolidate=True).values()) == [4]
    snapshot.estimates["default.web"] = Size(100, 3 * G)
    assert list(after_rebalance(snapshot, consolidate=True).values()) == [2, 2]


@pytest.mark.parametrize(
    "wish", [{"max_per_host": 1}, {"spread": (Spread("zone"),)}, {"strategy": "prefer-separate"}]
)
def test_estimates_do_not_keep_replicas_together(wish):
    hosts = [host(name, labels={"zone": name}) for name in "ab"]
    services = [web(2, **wish), service("db", memory=8 * G, movable=False)]
    snapshot = cluster(hosts, services, {"web": "aa", "db": "b"})
    assert after_rebalance(snapshot) == {"a": 1, "b": 1}


def test_the_solver_does_not_pile_up_what_reserves_nothing():
    wanted = Definitions((web(6), service("db", 3, memory=5 * G)))
    report = plan_report(cluster("abc"), wanted, False, 0, optimize=Optimize(10))
    starts = [row["host"] for row in report["actions"] if row["service"] == "web"]
    assert Counter(starts) == {"a": 2, "b": 2, "c": 2}


def test_check_names_the_losses_that_would_overload_the_rest():
    hosts = [host("a"), host("b"), host("c", memory=2 * G)]
    pool = Pool("default", max_size=Size(memory=G))
    snapshot = cluster(hosts, [web(2, Size(memory=7 * G))], {"web": "ab"}, [pool])
    report = check_report(snapshot, 0, "host", 10)
    assert report["redundant"]
    assert report["overloads"] == [{"lose": "a", "instances": 1}, {"lose": "b", "instances": 1}]
    (warning,) = (each for each in report["warnings"] if "overload" in each)
    assert warning.endswith("after losing a (likewise b)")
    snapshot.estimates["default.web"] = Size(100, 3 * G)
    assert check_report(snapshot, 0, "host", 10)["overloads"] == []
    assert snapshot.services["default.web"].memory == 0


def test_check_counts_estimates_against_the_room_for_reserved_instances():
    services = [web(1, Size(memory=4 * G)), service("db", memory=5 * G), service("log", cpu=100)]
    snapshot = cluster(
        ["a", host("b", memory=10 * G)], services, {"web": "a", "db": "b", "log": "b"}
    )
    assert check_report(snapshot, 0, "host", 10)["overloads"] == [{"lose": "b", "instances": 1}]


def test_the_verdict_says_whether_the_estimates_fit(tmp_path):
    measured = tmp_path / "measured.yaml"
    text = (FAULTS / "check-limits-only.yaml").read_text()
    measured.write_text(f"{text}estimates: [{{service: db, memory: 1G}}]\n")
    with Machine(tmp_path) as machine:
        by_limits = machine.run("check", "--cluster", FAULTS / "check-limits-only.yaml")
        by_use = machine.run("check", "--cluster", measured)
    assert "by estimates losing one host overloads the rest" in by_limits.out
    assert "1 instance would overload the other hosts after losing a" in by_limits.err
    assert by_use.out.startswith("Fits by estimates: no memory is reserved for 2 instances")
