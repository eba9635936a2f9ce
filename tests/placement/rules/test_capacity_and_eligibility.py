import pytest

from serviced_sched.analysis.preview import preview
from serviced_sched.model.host import MAX_INSTANCES_PER_HOST, Pool
from serviced_sched.model.task import Port, Task
from tests.support.builders import G, cluster, host, reasons, service, spread, where


def outcome(*arguments, **keywords):
    return preview(cluster(*arguments, **keywords), 0).outcome


def task_with_ports(*ports):
    return Task(image="web", ports=ports)


def test_an_instance_may_fill_a_host_exactly_but_not_exceed_it_by_a_byte():
    assert where(outcome("a", [service("web", memory=8 * G, cpu=8000)]), "web") == {0: "a"}
    assert where(outcome("a", [service("web", memory=8 * G + 1)]), "web") == {}


def test_capacity_is_the_total_times_the_overcommit_less_the_reserve():
    hosts = [host("a", cpu=2000, reserve_cpu=1000)]
    result = outcome(
        hosts, [service("web", 9, cpu=1000, memory=0)], pools=[Pool("default", cpu_overcommit=4)]
    )
    assert spread(result, "web") == {"a": 7}


def test_an_instance_that_does_not_fit_blocks_no_other():
    result = outcome("a", [service("big", memory=9 * G), service("small")])
    assert (where(result, "big"), where(result, "small")) == ({}, {0: "a"})


def test_higher_priority_is_placed_first():
    services = [service("low", memory=5 * G), service("high", memory=5 * G, priority=1)]
    result = outcome("a", services)
    assert (where(result, "low"), where(result, "high")) == ({}, {0: "a"})


def test_oversubscribing_falls_back_on_the_least_overfull_host():
    hosts = [host("a", memory=G), host("b", memory=2 * G)]
    assert where(outcome(hosts, [service("web", memory=4 * G, oversubscribe=True)]), "web") == {
        0: "b"
    }


def test_a_fixed_port_has_one_holder_per_host_and_protocol():
    services = [
        service("web", 3, task_with_ports(Port(80, 8080)), oversubscribe=True),
        service("udp", 2, task_with_ports(Port(80, 8080, "udp"))),
        service("dynamic", 4, task_with_ports(Port(8080))),
    ]
    result = outcome("ab", services)
    assert [len(where(result, name)) for name in ("web", "udp", "dynamic")] == [2, 2, 4]


def test_an_assignment_that_lists_no_claims_still_holds_its_port():
    services = [service(name, task=task_with_ports(Port(80, 80))) for name in ("old", "new")]
    hosts = [host("a", memory=64 * G), host("b")]
    assert where(outcome(hosts, services, {"old": "a"}), "new") == {0: "b"}


def test_no_host_takes_more_instances_than_its_documents_can_hold():
    result = outcome("a", [service("web", MAX_INSTANCES_PER_HOST + 1, memory=0)])
    assert reasons(result, "web") == {2000: "a is at the limit of 2000 instances"}


@pytest.mark.parametrize(
    ("hosts", "wanted", "reason"),
    [
        ([], {}, "pool default has no hosts"),
        ([host("a", pool="gpus")], {"pool": "gpu"}, "pool gpu has no hosts; did you mean gpus?"),
        (["a"], {"host": "z"}, "pinned to z, which is not in the cluster"),
        (["a", host("b", pool="x")], {"host": "b"}, "b is in pool x, not default"),
        (["a", host("b", memory=0)], {"host": "b"}, "b lacks 1G of the 1G of memory needed"),
        ([host("a", runtimes=("process",))], {}, "a does not offer the docker runtime"),
        ([host("a", faults={"docker": "down"})], {}, "a has its docker runtime down"),
        (["a"], {"cpu": 8500}, "a lacks 0.5 of the 8.5 cpu needed"),
        (
            ["a", host("b", memory=9 * G), host("c", unreachable_since=0), host("d", pool="x")],
            {"memory": 10 * G},
            "c is unreachable; b lacks 1G of the 10G of memory needed (likewise 1 more host)",
        ),
    ],
)
def test_a_pending_instance_says_why(hosts, wanted, reason):
    assert reasons(outcome(hosts, [service("web", **wanted)]), "web") == {0: reason}


def test_an_overcommitted_host_never_lacks_more_than_is_needed():
    services = [service("big", memory=11 * G), service("web", memory=4 * G)]
    assert reasons(outcome("a", services, {"big": "a"}), "web") == {
        0: "a lacks 4G of the 4G of memory needed, and is already 3G over its capacity"
    }


def test_a_refused_port_names_its_holder():
    result = outcome("a", [service("web", 2, task_with_ports(Port(80, 8080)))])
    assert reasons(result, "web") == {1: "a has port 8080/tcp taken by default.web/0"}
