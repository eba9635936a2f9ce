import random

import pytest
from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.analysis.redundancy_check import check
from serviced_sched.model.cluster import Settings
from serviced_sched.model.host import Pool
from serviced_sched.model.service import Spread
from tests.support.builders import G, cluster, host, redefine, service, where
from tests.support.losses import sized
from tests.support.operations import capacity_report


def counts(snapshot, *service, **size):
    report = capacity_report(snapshot, 0, *service, **size)
    return report["fit"], report["fit_redundant"]


def test_it_says_what_runs_out_on_how_many_hosts():
    snapshot = cluster(["a", "b", host("c", cpu=2000), host("d", pool="other")])
    report = capacity_report(snapshot, 0, cpu="1", memory="2G")
    assert (report["fit"], report["fit_redundant"]) == (10, 6)
    assert report["limits"] == [{"rule": "memory", "hosts": 2}, {"rule": "cpu", "hosts": 1}]


def test_the_counts_follow_a_services_rules_and_can_allow_for_a_lost_zone():
    hosts = [host(name, labels={"zone": zone}) for name, zone in zip("abcd", "xxyy", strict=True)]
    snapshot = cluster(hosts, [service("web", max_per_host=2)], {"web": "a"})
    snapshot.settings = Settings(brake_share=0.6)
    assert (counts(snapshot, "web"), counts(snapshot, "web", lose="zone")) == ((7, 5), (7, 3))


def test_a_pool_that_is_not_redundant_has_no_redundant_capacity():
    report = capacity_report(sized({"a": 16, "b": 8}, {"a": [9]}), 0, memory="1G")
    assert (report["fit"], report["fit_redundant"], report["limiting_loss"]) == (15, 0, "a")


def test_counting_stops_at_the_most_instances_that_a_service_may_have(monkeypatch):
    monkeypatch.setattr("serviced_sched.analysis.capacity.MAX_INSTANCES", 50)
    report = capacity_report(cluster("ab"), 0, memory="1M")
    assert (report["fit"], report["fit_redundant"], report["limits"]) == (50, 50, [])


@pytest.mark.parametrize("seed", range(16))
def test_the_counts_can_really_be_placed(seed):
    draw = random.Random(seed)
    hosts = [
        host(name, memory=draw.randint(8, 14) * G, labels={"zone": f"z{n % 3}"})
        for n, name in enumerate("abcde")
    ]
    rules = [{}, {"strategy": "pack"}, {"spread": (Spread("zone", 1),)}, {"standby": True}]
    old = service("old", 3, memory=draw.randint(2, 5) * G)
    web = service("web", 0, memory=draw.randint(1, 3) * G, **rules[seed % 4])
    pool = Pool("default", redundancy="host" if seed >= 8 else "")
    snapshot = preview(cluster(hosts, [old, web], pools=[pool]), 0).outcome
    fit, redundant = counts(snapshot, "web")
    redefine(snapshot, "web", instances=redundant)
    after = preview(snapshot, 0).outcome
    assert (len(where(after, "web")), check(after, 0, "host", 60).failures) == (redundant, [])
    assert redundant > 0
    snapshot.pools["default"] = replace(pool, redundancy="")
    redefine(snapshot, "web", instances=fit + 1)
    assert len(where(preview(snapshot, 0).outcome, "web")) == fit
