import random

import pytest

from serviced_sched.analysis.preview import preview
from serviced_sched.model.devices import Device, DeviceRequest
from serviced_sched.model.host import Pool
from serviced_sched.model.task import Task
from serviced_sched.placement.ledger import Ledger
from serviced_sched.placement.request import PlacementRequest
from serviced_sched.placement.select import choose
from serviced_strategies import least_waste
from tests.support.builders import G, cluster, host, reasons, service, spread, where


def make_devices(count, model="", kind="gpu"):
    return tuple(Device(f"{kind}{n}", kind, model, f"/dev/{kind}{n}") for n in range(count))


def device_task(count=1, share=1000, models=(), kind="gpu"):
    return Task(image="job", devices=(DeviceRequest(kind, count, share, models),))


def outcome(hosts, services, placed=None, strategy="least-waste"):
    return preview(cluster(hosts, services, placed, [Pool("default", strategy)]), 0).outcome


def assert_only_least_waste_places_all(hosts, services, placed=None):
    assert not any(outcome(hosts, services, placed).waiting.values())
    assert any(outcome(hosts, services, placed, "pack").waiting.values())


@pytest.mark.parametrize("kind", ["gpu", "fpga"])
def test_leaves_the_cpu_that_a_device_needs(kind):
    hosts = [host("a", devices=make_devices(1, kind=kind)), host("b", cpu=16000)]
    train = service("train", task=device_task(kind=kind), cpu=4000)
    assert_only_least_waste_places_all(hosts, [service("web", cpu=6000), train])


def test_leaves_enough_cpu_for_every_gpu_and_not_just_the_next():
    hosts = [host("a", devices=make_devices(4)), host("b", cpu=16000, devices=make_devices(4))]
    services = [service("web", cpu=4000), service("train", 8, device_task(), cpu=2000)]
    assert_only_least_waste_places_all(hosts, services)


def test_leaves_a_remainder_that_the_mix_can_use():
    hosts = [host(name, devices=make_devices(1)) for name in "ab"]
    shares = {"old": 500, "older": 300, "small": 200, "half": 500, "other-half": 500}
    services = [service(name, task=device_task(share=share)) for name, share in shares.items()]
    assert_only_least_waste_places_all(hosts, services, {"old": "a", "older": "b"})


def test_keeps_a_gpu_model_for_services_that_need_it():
    hosts = [host("a", devices=make_devices(1, "A100")), host("b", devices=make_devices(1, "T4"))]
    services = [
        service("any", task=device_task()),
        service("picky", task=device_task(models=("a100",))),
    ]
    assert_only_least_waste_places_all(hosts, services)


def test_keeps_gpus_together_for_services_that_need_several():
    hosts = [host("a", devices=make_devices(2)), host("b", devices=make_devices(3))]
    services = [service("one", task=device_task()), service("pairs", 2, device_task(2))]
    assert_only_least_waste_places_all(hosts, services)


def test_keeps_a_host_with_two_kinds_of_device_for_services_that_need_both():
    hosts = [
        host("a", devices=make_devices(1) + make_devices(1, kind="nic")),
        host("b", devices=make_devices(1)),
    ]
    both = Task(image="job", devices=(DeviceRequest("gpu"), DeviceRequest("nic")))
    services = [service("one", task=device_task()), service("both", task=both)]
    assert_only_least_waste_places_all(hosts, services)


def test_without_devices_takes_the_host_whose_proportions_match():
    hosts = [host("a", cpu=4000, memory=8 * G), host("b", cpu=16000, memory=4 * G)]
    services = [
        service("compute", cpu=4000, memory=G),
        service("even", 7, cpu=1000, memory=G),
    ]
    assert_only_least_waste_places_all(hosts, services)


def test_running_instances_are_part_of_the_mix():
    hosts = [
        host(name, devices=make_devices(1, model)) for name, model in zip("abc", "XYX", strict=True)
    ]
    services = [
        service("picky", task=device_task(models=("X",))),
        service("any", task=device_task()),
    ]
    assert where(outcome(hosts, services, {"picky": "c"}), "any") == {0: "b"}
    assert where(outcome(hosts, services[1:]), "any") == {0: "a"}


def test_a_request_for_a_device_that_no_host_has_does_not_affect_other_services():
    result = outcome("ab", [service("web", 3), service("train", task=device_task())])
    assert len(where(result, "web")) == 3
    assert "has no gpu" in reasons(result, "train")[0]


def test_oversubscribing_fills_the_hosts_that_fit_then_the_least_overfull():
    hosts = [host("a", memory=2 * G), host("b", memory=4 * G)]
    for count, expected in [(6, {"a": 2, "b": 4}), (9, {"a": 3, "b": 6})]:
        result = outcome(hosts, [service("web", count, oversubscribe=True)])
        assert spread(result, "web") == expected


def test_instances_that_reserve_nothing_are_spread():
    assert spread(outcome("abc", [service("web", 6, memory=0)]), "web") == dict.fromkeys("abc", 2)


@pytest.mark.parametrize("seed", range(10))
def test_a_batch_with_a_warm_cache_equals_single_picks_with_a_cold_one(seed):
    draw = random.Random(seed)
    hosts = [
        host(name, cpu=draw.choice([8000, 16000]), devices=make_devices(draw.randrange(5), model))
        for name, model in zip("abcdef", "XXXYYY", strict=True)
    ]
    tasks = [
        None,
        device_task(),
        device_task(2),
        device_task(share=300),
        device_task(share=450, models=("Y",)),
    ]
    services = [
        service(f"s{n}", 6, task, cpu=draw.randrange(500, 3000)) for n, task in enumerate(tasks)
    ]
    ledger = Ledger(cluster(hosts, services, pools=[Pool("default", "least-waste")]))
    for each in map(PlacementRequest, services):
        batch, singles = choose(ledger, each, 6), []
        with ledger.trial() as trial:
            for _ in range(6):
                least_waste._demand.cache_clear()
                for name in choose(ledger, each, 1).hosts:
                    singles.append(trial.place(each, name).host)
        assert (batch.hosts, batch.failure) == (singles, "")
