import pytest

from serviced_sched.model.host import Cordon, Pool
from serviced_sched.model.service import Affinity, Spread
from serviced_sched.model.task import Port, Task
from serviced_sched.operations.rebalance import score_report
from serviced_sched.placement import ledger, rules
from serviced_sched.placement.rules.interface import Rule
from tests.support.builders import G, cluster, host, service


def amounts(snapshot, *kinds):
    terms = score_report(snapshot)["terms"]
    return {term["name"]: term["amount"] for term in terms if term["kind"] in kinds}


def test_evenness_is_the_deviation_of_memory_shares_and_of_cpu_per_core():
    hosts = [host("a"), host("b", reserve_memory=2 * G, reserve_cpu=2000)]
    web = service("web", 4, cpu=4000)
    snapshot = cluster(hosts, [web], {"web": "aaaa"}, [Pool("default", cpu_overcommit=4)])
    assert amounts(snapshot, "evenness") == {"memory": (0.5 - 0.25) / 2, "cpu": (2 - 0.25) / 2}
    assert score_report(snapshot)["score"] == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"cordon": Cordon("c")},
        {"unreachable_since": 0},
        {"burst": True},
        {"memory": 0, "cpu": 0},
        {"pool": "other"},
    ],
)
def test_a_host_that_takes_no_ordinary_work_does_not_make_a_pool_uneven(fields):
    snapshot = cluster(["a", "b", host("c", **fields)], [service("web", 2, cpu=500)], {"web": "ab"})
    assert score_report(snapshot)["score"] == 0


def test_pools_are_scored_separately_and_added_up():
    hosts = ["a", "b", host("c", pool="big"), host("d", pool="big")]
    services = [service("web", 2), service("db", memory=4 * G, pool="big")]
    report = score_report(cluster(hosts, services, {"web": "aa", "db": "c"}))
    assert report["pools"] == [{"name": "big", "score": 0.25}, {"name": "default", "score": 0.125}]
    assert report["score"] == 0.375


@pytest.mark.parametrize(
    ("fields", "kind", "expected"),
    [
        ({"memory": 5 * G}, "rule", {"memory": 2}),
        ({"requires": "name = b"}, "rule", {"requires": 2}),
        ({"host": "b"}, "rule", {"pin": 2}),
        ({"pool": "other"}, "rule", {"pool": 2}),
        ({"max_per_host": 1}, "rule", {"max_per_host": 2}),
        ({"strategy": "require-separate"}, "rule", {"require-separate": 2}),
        ({"task": Task(image="web", ports=(Port(80, 80),))}, "rule", {"port": 2}),
        ({"anti_affinity": (Affinity("web"),)}, "rule", {"anti_affinity": 2}),
        ({"spread": (Spread("host", 1),)}, "rule", {"spread": 2}),
        ({"spread": (Spread("host"),)}, "preference", {"spread": 2}),
        ({"anti_affinity": (Affinity("web", soft=True),)}, "preference", {"affinity": 2}),
        ({"strategy": "prefer-separate"}, "preference", {"prefer-separate": 2}),
    ],
)
def test_each_violation_is_a_term_of_its_own(fields, kind, expected):
    snapshot = cluster("ab", [service("web", 2, **fields)], {"web": "aa"})
    assert amounts(snapshot, kind) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"strategy": "prefer-separate"},
        {"spread": (Spread("host", 1),)},
        {"memory": 5 * G, "oversubscribe": True},
        {"requires": "instances < 1"},
    ],
)
def test_a_placement_that_cannot_be_improved_has_no_penalty(fields):
    snapshot = cluster("abc", [service("web", 5, **fields)], {"web": "aabbc"})
    assert amounts(snapshot, "rule", "preference") == {}


def test_a_new_rule_adds_to_the_score(monkeypatch):
    class Nowhere(Rule):
        name = "nowhere"

        def room(self, request):
            return self.table.zeros()

        def refusal(self, request, row):
            return "never"

    monkeypatch.setattr(ledger, "RULES", (*rules.RULES, Nowhere))
    assert amounts(cluster("a", [service("web")], {"web": "a"}), "rule") == {"nowhere": 1}


def test_an_empty_cluster_scores_zero():
    assert score_report(cluster("")) == {"score": 0, "pools": [], "terms": []}
