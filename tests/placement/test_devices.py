from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.model.devices import Device, DeviceRequest, claimed_devices
from serviced_sched.model.task import Task
from tests.support.builders import cluster, host, reasons, redefine, service


def carded(name, *models):
    return host(name, devices=tuple(Device(f"gpu{n}", "gpu", m) for n, m in enumerate(models)))


def asking(name, instances=1, **request):
    return service(name, instances, Task(image=name, devices=(DeviceRequest("gpu", **request),)))


def outcome(*arguments, **keywords):
    return preview(cluster(*arguments, **keywords), 0).outcome


def cards(snapshot):
    return [claimed_devices(assignment.claims) for assignment in snapshot.assignments()]


def test_whole_cards_of_the_model_are_handed_out_once_and_their_holder_is_named():
    result = outcome([carded("a", "T4", "A10", "T4")], [asking("ml", 2, count=2, models=("t4",))])
    assert cards(result) == [{"gpu0": 1000, "gpu2": 1000}]
    assert "gpu0 is held by default.ml/0" in reasons(result, "ml")[1]


def test_a_host_without_the_model_says_so():
    result = outcome([carded("a", "T4")], [asking("ml", models=("A10",))])
    assert reasons(result, "ml") == {0: "a has no gpu of model A10"}


def test_shares_fill_one_card_and_leave_the_other_whole():
    result = outcome([carded("a", "T4", "T4")], [asking("half", 2, share=500), asking("whole")])
    assert cards(result) == [{"gpu0": 500}, {"gpu0": 500}, {"gpu1": 1000}]


def test_what_is_left_of_two_cards_does_not_add_up():
    result = outcome([carded("a", "T4", "T4")], [asking("ml", 3, share=600)])
    assert cards(result) == [{"gpu0": 600}, {"gpu1": 600}]
    assert "gpu0 has 0.4 free" in reasons(result, "ml")[2]


def test_copies_that_share_a_card_can_all_be_replaced_at_once():
    snapshot = outcome([carded("a", "T4")], [asking("ml", 3, share=300)])
    redefine(snapshot, "ml", instances=2, change_options=("restartAllOnInstanceChanged",))
    result = preview(snapshot, 0)
    assert [action.kind for action in result.actions] == ["stop", "replace", "replace"]
    assert cards(result.outcome) == [{"gpu0": 300}] * 2


def test_a_gang_that_shares_several_cards_takes_them_evenly():
    gang = replace(asking("ml", 3, count=2, share=500), gang=True)
    assert len(cards(outcome([carded("a", "T4", "T4", "T4")], [gang]))) == 3


def test_all_means_every_card_of_whichever_host_it_gets():
    hosts = [carded("a", "T4"), carded("b", "T4", "T4", "A10"), host("c")]
    result = outcome(hosts, [asking("ml", 3, every=True)])
    assert sorted(map(len, cards(result))) == [1, 3]
    assert list(reasons(result, "ml")) == [2]


def test_services_that_ask_for_a_share_of_all_cards_run_together():
    services = [asking(name, share=1, every=True) for name in ("chat", "speech")]
    assert cards(outcome([carded("a", "T4", "T4")], services)) == [{"gpu0": 1, "gpu1": 1}] * 2


def test_all_never_settles_for_the_cards_that_are_left():
    services = [replace(asking("own"), priority=1), asking("rest", share=1, every=True)]
    result = outcome([carded("a", "T4", "T4")], services)
    assert cards(result) == [{"gpu0": 1000}]
    assert "gpu0 is held by default.own/0" in reasons(result, "rest")[0]


def test_a_device_that_docker_cannot_find_is_refused_in_the_plan():
    bare = host("a", devices=(Device("fpga0", "fpga"),), runtimes=("docker", "process"))
    named = host("b", devices=(Device("fpga0", "fpga", cdi="vendor.com/fpga=0"),))
    task = Task(image="solver", devices=(DeviceRequest("fpga"),))
    [reason] = reasons(outcome([bare], [service("solver", 1, task)]), "solver").values()
    assert "a cannot pass fpga0 to a container (give it a `path` or a `cdi` name" in reason
    assert [
        assignment.host
        for assignment in outcome([bare, named], [service("s", 2, task)]).assignments()
    ] == ["b"]
    process = replace(task, image="", command="solve")
    with_driver = replace(task, devices=(DeviceRequest("fpga", driver="vendor"),))
    for usable in (process, with_driver):
        assert cards(outcome([bare], [service("solver", 1, usable)])) == [{"fpga0": 1000}]
