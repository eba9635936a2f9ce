import random
import time
from collections import Counter

import pytest
from msgspec.structs import replace

from serviced_sched.analysis import exact_repair, redundancy_check
from serviced_sched.analysis.exact_repair import solve_loss
from serviced_sched.analysis.redundancy_check import check
from serviced_sched.analysis.solver.integer_program import TooLarge
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.errors import BadInput
from serviced_sched.model.storage import Datastore
from serviced_sched.model.task import Task, Volume
from serviced_sched.planning.planner import plan
from serviced_sched.planning.redundancy.backtrack import improve
from serviced_sched.planning.redundancy.greedy import Arrangement
from serviced_sched.planning.redundancy.losses import simulate_loss
from serviced_sched.planning.state import PlanState
from tests.support.builders import G, cluster, definitions, host, service
from tests.support.losses import STUCK, fewest_stuck, ganeti, settled_cluster, sized
from tests.support.operations import plan_report
from tests.support.random_clusters import networked_cluster, random_cluster

DATA = Task(image="db", volumes=(Volume("volume", "data", "/data"),))


def failures(snapshot, label="host", time_limit=60):
    found = check(snapshot, 0, label, time_limit).failures
    return {each.lose: (each.verdict, each.unplaced) for each in found}


def failure_reasons(snapshot):
    return [
        reason for f in check(snapshot, 0, "host", 60).failures for reason in f.reasons.values()
    ]


def pending_without(snapshot, *names):
    return plan_report(snapshot, definitions(), False, 0, without=names)["pending"]


def mark_down(snapshot, name):
    snapshot.hosts[name] = replace(snapshot.hosts[name], unreachable_since=-1)
    return snapshot


def with_assignment(snapshot, name, at, goal):
    owner, document = snapshot.services[f"default.{name}"], snapshot.host_assignments[at]
    assignment = Assignment(
        owner.key, 0, at, document.next_serial, owner.revision, goal=goal, claims=None
    )
    assignments = (*document.assignments, assignment)
    snapshot.host_assignments[at] = replace(
        document, assignments=assignments, next_serial=assignment.serial + 1
    )
    return snapshot


@pytest.mark.parametrize("name", STUCK)
def test_ganeti_files_get_the_exact_answers_and_plan_agrees(name):
    snapshot = ganeti(name)
    found = failures(snapshot)
    assert {lose: each[0] for lose, each in found.items()} == dict.fromkeys(STUCK[name], "stuck")
    for each in snapshot.hosts:
        assert len(pending_without(snapshot, each)) == found.get(each, ("", 0))[1]


def test_free_memory_on_different_hosts_does_not_add_up():
    snapshot = sized(dict.fromkeys("abc", 8), dict.fromkeys("abc", (5,)))
    assert failures(snapshot) == dict.fromkeys("abc", ("stuck", 1))
    assert (
        failure_reasons(snapshot)[0]
        == "b lacks 2G of the 5G of memory needed (likewise 1 more host)"
    )


def test_an_instance_that_is_pinned_or_tied_to_its_data_makes_its_host_stuck():
    services = [service("pin", host="a"), service("db", task=DATA)]
    services.append(service("cache", task=DATA, disposable_data=True))
    snapshot = cluster("abc", services, {"pin": "a", "db": "b", "cache": "c"})
    assert failures(snapshot) == dict.fromkeys("ab", ("stuck", 1))
    assert failure_reasons(snapshot) == [
        "it is pinned to a",
        "its data is on b",
    ]


def test_a_whole_gang_is_stuck_if_one_member_is_tied_to_its_data():
    task = Task(image="db", volumes=(Volume("volume", "data", "/data", size=G, rank="-size"),))
    snapshot = cluster("ab", [service("db", 2, task, gang=True)], {"db": "aa"})
    snapshot.datastores["ssd"] = Datastore("ssd", "/ssd", G)
    snapshot.datastores["nfs"] = Datastore("nfs", "/nfs", 2 * G, shared=True)
    assert failure_reasons(snapshot)[1] == "another member of its gang cannot move"
    assert failures(snapshot) == {"a": ("stuck", len(pending_without(snapshot, "a")))}


def test_a_placement_is_not_reused_for_the_loss_of_its_own_host():
    snapshot = sized({"a": 5, "b": 10, "c": 4}, {"a": [5], "b": [5]})
    assert failures(snapshot) == {"b": ("stuck", 1)}


def test_a_per_host_instance_needs_no_repair_but_takes_room():
    services = [service("agent", "per-host", memory=5 * G), service("web", memory=3 * G)]
    assert failures(cluster("ab", services, {"agent": "ab", "web": "a"})) == {}
    services[1] = service("web", 2, memory=2 * G)
    assert set(failures(cluster("ab", services, {"agent": "ab", "web": "ab"}))) == {"a", "b"}


def test_all_hosts_of_a_zone_are_lost_together():
    hosts = [host(name, labels={"zone": zone}) for name, zone in zip("abc", "xxy", strict=True)]
    snapshot = cluster(hosts, [service("web", 3, memory=3 * G)], {"web": "abc"})
    assert (failures(snapshot), failures(snapshot, "zone")) == ({}, {"x": ("stuck", 1)})
    assert len(pending_without(snapshot, "zone=x")) == len(pending_without(snapshot, "a", "b")) == 1
    with pytest.raises(BadInput, match="did you mean zone"):
        failures(snapshot, "zones")


def test_instances_on_a_host_that_is_down_are_repaired_before_the_check():
    snapshot = mark_down(sized(dict.fromkeys("abc", 8), {"a": [5], "b": [5]}), "a")
    assert set(failures(snapshot)) == {"b", "c"}
    snapshot = mark_down(sized({"a": 16, "b": 8, "c": 8}, {"a": [9], "b": [5]}), "a")
    assert failures(snapshot) == {"a": ("stuck", 1)}


def test_an_unplaced_instance_is_counted_where_it_would_go():
    result = check(cluster("ab", [service("web", 3, memory=5 * G)]), 0, "host", 60)
    assert [each.lose for each in result.failures] == ["a", "b"]
    assert "2 instances not yet placed" in result.warnings[0]
    assert "1 instance that cannot be placed" in result.warnings[1]


@pytest.mark.parametrize("goal", ["overlap", "hold"])
def test_an_instance_that_is_moving_needs_one_of_its_two_hosts(goal):
    snapshot = with_assignment(sized({"a": 8, "b": 8}, {"a": [5]}), "a0", "b", goal)
    assert (failures(snapshot), pending_without(snapshot, "a")) == ({}, [])


def test_standbys_take_over_in_the_room_that_they_share():
    snapshot = sized({"a": 6, "b": 6, "c": 6}, {"a": [6], "b": [6]}, standby=True)
    with_assignment(with_assignment(snapshot, "a0", "c", "standby"), "b0", "c", "standby")
    assert (failures(snapshot), pending_without(snapshot, "a")) == ({}, [])


def test_a_new_standby_does_not_take_the_room_of_a_repair():
    services = [service("pair", memory=4 * G, standby=True), service("web", memory=6 * G)]
    hosts = ["a", host("b", memory=4 * G), "c"]
    snapshot = with_assignment(
        cluster(hosts, services, {"pair": "b", "web": "a"}), "pair", "a", "standby"
    )
    assert ("a" in failures(snapshot), pending_without(snapshot, "a")) == (False, [])


def test_the_planner_repairs_a_loss_in_a_cluster_too_large_for_the_leaders_solver():
    full = {f"x{n}": 1 for n in range(3400)}
    snapshot = sized({"a": 12, "b": 8, "c": 8} | full, {"a": [3, 3, 6]})
    starts = [
        action for action in plan(mark_down(snapshot, "a"), 100).actions if action.kind == "start"
    ]
    assert sorted(action.service for action in starts) == sorted(snapshot.services)


def test_a_rule_that_the_solver_cannot_express_is_searched():
    picky = service("picky", memory=2 * G, requires="instances >= 1")
    snapshot = cluster("ab", [picky, service("web")], {"picky": "a", "web": "a"})
    assert (failures(snapshot), pending_without(snapshot, "a")) == ({}, [])
    snapshot = cluster("ab", [picky], {"picky": "a"})
    assert failures(snapshot) == {"a": ("stuck", 1)}


def test_unknown_means_that_time_ran_out(monkeypatch):
    snapshot = sized({"a": 32, "b": 8, "c": 8}, {"a": [5, 5, 5]})
    assert failures(snapshot, time_limit=0) == {"a": ("unknown", 1)}
    monkeypatch.setattr(redundancy_check, "WorkLimit", lambda: lambda _: False)
    assert failures(snapshot) == {"a": ("stuck", 1)}


def test_many_instances_are_searched_when_the_rules_refuse_the_solvers_answer():
    picky = service("picky", 250, cpu=0, memory=0, requires="instances >= 1")
    assert failures(cluster("ab", [picky], {"picky": "a" * 250})) == {"a": ("stuck", 250)}


def test_a_loss_too_large_for_the_solver_is_searched(monkeypatch):
    def too_large(*_):
        raise TooLarge

    monkeypatch.setattr(exact_repair, "place_most", too_large)
    monkeypatch.setattr(redundancy_check, "WorkLimit", lambda: lambda _: False)
    snapshot = sized({"a": 32, "b": 8, "c": 8}, {"a": [5, 5, 5]})
    assert failures(snapshot) == {"a": ("stuck", 1)}


def test_a_surplus_instance_needs_no_repair():
    snapshot = cluster("ab", [service("web", 1, memory=5 * G)], {"web": "ab"})
    result = check(snapshot, 0, "host", 60)
    assert (result.failures, pending_without(snapshot, "a")) == ([], [])
    assert "1 surplus instance" in result.warnings[0]
    assert len(list(snapshot.assignments())) == 2


def compare_with_brute_force(seeds, make=random_cluster):
    verdicts = Counter()
    for seed in seeds:
        snapshot = settled_cluster(random.Random(seed), make)
        # Brute force knows only about room.
        snapshot.settings = replace(snapshot.settings, brake_hosts=0)
        for key, each in snapshot.services.items():
            snapshot.services[key] = replace(each, on_disconnect="replace")
        state = PlanState(snapshot)
        ledger = state.ledger
        for label in sorted({"host", "zone"} & {"host", *ledger.table.label_names}):
            found, domains = failures(snapshot, label), ledger.table.domains(label)
            for code, value in list(enumerate(domains.values))[1:]:
                mask = domains.codes == code
                gone = [name for name in snapshot.hosts if mask[ledger.table.row[name]]]
                if (
                    not 0
                    < sum(assignment.host in gone for assignment in snapshot.assignments())
                    <= 5
                ):
                    continue
                stuck, case = fewest_stuck(snapshot, gone), (seed, value)
                verdicts[bool(stuck)] += 1
                assert found.get(value) == (("stuck", stuck) if stuck else None), case
                if not stuck:
                    assert pending_without(snapshot, *gone) == [], case
                # Each exact search must find the answer alone, with no greedy search before it.
                with simulate_loss(state, mask) as (requests, tied):
                    nothing = Arrangement([], requests)
                    solved = solve_loss(ledger, requests, nothing, time.monotonic() + 60)
                    searched = improve(ledger, requests, nothing, lambda _: True)
                assert solved.is_decided, case
                assert bool(solved.unplaced or tied) == bool(stuck), case
                assert len(searched.unplaced) + len(tied) == stuck, case
    assert min(verdicts[True], verdicts[False]) > len(seeds) / 3


def test_it_agrees_with_brute_force_under_every_kind_of_rule():
    compare_with_brute_force(range(20))


@pytest.mark.full
def test_it_agrees_with_brute_force_on_many_clusters():
    compare_with_brute_force(range(20, 150))


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 150), marks=pytest.mark.full)])
def test_it_agrees_with_brute_force_when_few_addresses_are_free(seeds):
    compare_with_brute_force(seeds, networked_cluster)
