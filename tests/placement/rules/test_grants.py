"""Every kind of decision obeys grants and quotas."""

import pytest
from msgspec.structs import replace

from serviced_sched.analysis.capacity import capacity
from serviced_sched.analysis.optimize import optimize
from serviced_sched.analysis.preview import preview
from serviced_sched.analysis.rebalance.rebalance import rebalance
from serviced_sched.analysis.redundancy_check import check
from serviced_sched.model.access import Grant, Quota
from serviced_sched.model.action import Proposal, Suggestion
from serviced_sched.model.host import Pool
from serviced_sched.model.storage import Datastore
from serviced_sched.model.task import Task, Volume
from serviced_sched.placement import ledger, rules
from serviced_sched.placement.rules.grants import GrantRule, QuotaRule
from tests.placement import test_random_clusters
from tests.support.builders import G, cluster, host, reasons, service, spread, where
from tests.support.operations import explanation
from tests.support.random_clusters import granted_cluster


def with_grant(snapshot, app="default", **parts):
    snapshot.grants[app] = Grant(app, **parts)
    return snapshot


def outcome_of(snapshot):
    return preview(snapshot, 0).outcome


def test_an_apps_own_grant_overrides_the_grant_for_all_apps():
    snapshot = cluster([host("web-1"), host("web-2"), host("db-1")], [service("web", 4)])
    assert spread(outcome_of(with_grant(snapshot, "*", hosts=("db-1",))), "web") == {"db-1": 4}
    assert spread(outcome_of(with_grant(snapshot, hosts=("web-*",))), "web") == {
        "web-1": 2,
        "web-2": 2,
    }


def test_explain_says_that_no_host_is_authorised():
    outcome = outcome_of(with_grant(cluster("ab", [service("web")]), pools=("other",)))
    report = explanation(outcome, "web", 0)
    assert report["reason"] == "app default is not authorised to use any host in pool default"
    assert (report["funnel"]["pool"], report["funnel"]["allowed"]) == (2, 0)
    assert [row["rules"] for row in report["hosts"]] == [["grant"], ["grant"]]


def test_a_per_host_service_covers_its_granted_hosts_up_to_its_quota():
    snapshot = cluster("abcd", [service("web", "per-host")])
    outcome = outcome_of(with_grant(snapshot, hosts=("b", "c")))
    assert (spread(outcome, "web"), reasons(outcome, "web")) == ({"b": 1, "c": 1}, {})
    assert len(where(outcome_of(with_grant(snapshot, quota=Quota(instances=3))), "web")) == 3


def test_a_disk_goes_only_on_a_granted_datastore():
    task = Task(image="db", volumes=(Volume("volume", "data", "/data", size=G),))
    snapshot = cluster("a", [service("db", task=task)])
    snapshot.datastores = {n: Datastore(n, f"/{n}", s * G) for n, s in (("big", 9), ("small", 2))}
    (disk,) = outcome_of(with_grant(snapshot, datastores=("s*",))).host_assignments["a"].volumes
    assert disk.datastore == "small"
    why = reasons(outcome_of(with_grant(snapshot, datastores=())), "db")[0]
    assert "only big, small for volume data, which app default is not authorised to use" in why


@pytest.mark.parametrize("fields", [{}, {"oversubscribe": True}, {"standby": True}])
def test_a_quota_caps_an_app_over_all_its_services(fields):
    services = [service("api", 2, **fields), service("web", 4, **fields), service("x", 4, app="y")]
    outcome = outcome_of(with_grant(cluster("abc", services), quota=Quota(memory=7 * G // 2)))
    assert (len(where(outcome, "api")), len(where(outcome, "web"))) == (2, 1)
    assert sum(assignment.service == "y.x" for assignment in outcome.assignments()) == 4
    assert reasons(outcome, "web")[1] == (
        "app default has 3G of memory, with a quota of 3.5G of memory, and this needs 1G of memory"
    )


def test_a_proposal_cannot_exceed_the_quota():
    snapshot = with_grant(cluster("ab", [service("web", 4)]), quota=Quota(instances=2))
    snapshot.proposals["p"] = Proposal(
        tuple(Suggestion("default.web", n, "b") for n in range(4)), 9
    )
    assert spread(outcome_of(snapshot), "web") == {"b": 2}


def test_the_solver_places_the_most_instances_that_a_quota_allows():
    services = [service("big", memory=4 * G), service("web", 5)]
    result = optimize(with_grant(cluster("ab", services), quota=Quota(memory=4 * G)), 0, 10)
    assert (result.ordinary.placed[0], result.best.placed[0], result.status) == (1, 4, "optimal")


@pytest.mark.parametrize("owner", ["default", "other"])
@pytest.mark.parametrize(("limit", "evicted"), [(0, False), (9, True)])
def test_nothing_is_preempted_for_a_slot_that_its_quota_refuses(owner, limit, evicted):
    services = [service("low", memory=8 * G), service("high", priority=5, app=owner)]
    snapshot = cluster("a", services, {"low": "a"}, [Pool("default", preempt=True, make_room=True)])
    with_grant(snapshot, owner, quota=Quota(instances=limit + (owner == "default")))
    assert (not where(outcome_of(snapshot), "low")) == evicted


def test_a_slot_that_waits_for_its_lost_data_still_counts_against_the_quota():
    task = Task(image="db", volumes=(Volume("volume", "data", "/data"),))
    hosts = [host("a", unreachable_since=-999), host("b")]
    snapshot = cluster(hosts, [service("db", 2, task)], {"db": "a"})
    assert where(outcome_of(with_grant(snapshot, quota=Quota(instances=1))), "db") == {0: "a"}


def test_check_uses_only_granted_hosts_and_ignores_the_quota():
    services = [service("api", app="other", instances=0), service("web", 2)]
    snapshot = cluster("abc", services, {"web": "aa"})
    assert check(with_grant(snapshot, quota=Quota(instances=1)), 0, "host", 5).failures == []
    (failure,) = check(with_grant(snapshot, hosts=("a",)), 0, "host", 5).failures
    assert (failure.lose, failure.unplaced) == ("a", 2)


def test_capacity_applies_the_quota_to_a_service_but_not_to_a_plain_size():
    snapshot = cluster("abc", [web := service("web", 2)], {"web": "ab"})
    result = capacity(with_grant(snapshot, "*", quota=Quota(instances=5)), 0, web, "host")
    assert (result.fit, result.redundant, result.limits) == (3, 3, [("quota", 3)])
    assert capacity(snapshot, 0, replace(web, name="size"), "host").fit == 22


def test_rebalancing_moves_an_instance_off_a_host_that_is_no_longer_granted():
    snapshot = cluster("abc", [service("web", 3)], {"web": "abc"})
    (move,) = rebalance(with_grant(snapshot, hosts=("b", "c"), quota=Quota(instances=1)), 0).moves
    assert move.source == "a"


def find_faults(seed):
    return test_random_clusters.find_faults(seed, granted_cluster)


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 600), marks=pytest.mark.full)], ids=["few", "many"]
)
def test_random_clusters_obey_their_grants_and_use_them_fully(seeds):
    assert [(seed, fault) for seed in seeds for fault in find_faults(seed)] == []


@pytest.mark.parametrize("rule", [GrantRule, QuotaRule])
def test_the_checker_notices_when_the_grant_or_quota_rule_is_switched_off(monkeypatch, rule):
    off = type("Off", (rule,), {"room": lambda *_: None, "total": lambda *_: 2**40})
    monkeypatch.setattr(ledger, "RULES", [off if r is rule else r for r in rules.RULES])
    assert any(found == rule.name for seed in range(300) for found, _ in find_faults(seed))
