import random
from statistics import pstdev

import pytest

from serviced_sched.analysis.preview import preview
from tests.support.builders import G, cluster, host, service, spread, where


@pytest.mark.parametrize("seed", range(20))
def test_each_instance_goes_where_it_leaves_the_lowest_score(seed):
    draw = random.Random(seed)
    hosts = [
        host(
            name,
            cpu=draw.randint(8, 32) * 1000,
            memory=draw.randint(24, 64) * G,
            reserve_cpu=draw.randint(0, 4000),
            reserve_memory=draw.randint(0, 8 * G),
        )
        for name in "abcd"
    ]
    web = service("web", 8, cpu=500, memory=2 * G, strategy="min-variance")

    def score(placed):
        memory = [(h.reserve_memory + placed.count(h.name) * web.memory) / h.memory for h in hosts]
        cpu = [(h.reserve_cpu + placed.count(h.name) * web.cpu) / h.cpu for h in hosts]
        return pstdev(memory) + pstdev(cpu)

    expected = []
    for _ in range(8):
        expected.append(min("abcd", key=lambda name: score([*expected, name])))
    assert list(where(preview(cluster(hosts, [web]), 0).outcome, "web").values()) == expected


def test_instances_that_reserve_nothing_are_spread_over_the_hosts_that_have_a_size():
    web = service("web", 6, memory=0, strategy="min-variance")
    outcome = preview(cluster(["a", "b", host("c", cpu=0, memory=0)], [web]), 0).outcome
    assert spread(outcome, "web") == {"a": 3, "b": 3}


def test_it_oversubscribes_only_once_nothing_fits():
    web = service("web", 4, memory=5 * G, strategy="min-variance", oversubscribe=True)
    assert list(where(preview(cluster("ab", [web]), 0).outcome, "web").values()) == list("abab")
