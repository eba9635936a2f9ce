from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.model.devices import Device, DeviceRequest, claimed_devices
from serviced_sched.model.task import Task
from tests.support.builders import cluster, host, reasons, redefine, service


def gpu_host(name, *models):
    return host(name, devices=tuple(Device(f"gpu{n}", "gpu", m) for n, m in enumerate(models)))


def gpu_service(name, instances=1, **request):
    return service(name, instances, Task(image=name, devices=(DeviceRequest("gpu", **request),)))


def outcome(*arguments, **keywords):
    return preview(cluster(*arguments, **keywords), 0).outcome


def device_shares(snapshot):
    return [claimed_devices(assignment.claims) for assignment in snapshot.assignments()]


def test_a_whole_gpu_has_one_holder_and_the_refusal_names_it():
    result = outcome(
        [gpu_host("a", "T4", "A10", "T4")], [gpu_service("ml", 2, count=2, models=("t4",))]
    )
    assert device_shares(result) == [{"gpu0": 1000, "gpu2": 1000}]
    assert "gpu0 is held by default.ml/0" in reasons(result, "ml")[1]


def test_a_host_without_the_model_says_so():
    result = outcome([gpu_host("a", "T4")], [gpu_service("ml", models=("A10",))])
    assert reasons(result, "ml") == {0: "a has no gpu of model A10"}


def test_shares_fill_one_gpu_and_leave_the_other_whole():
    result = outcome(
        [gpu_host("a", "T4", "T4")], [gpu_service("half", 2, share=500), gpu_service("whole")]
    )
    assert device_shares(result) == [{"gpu0": 500}, {"gpu0": 500}, {"gpu1": 1000}]


def test_the_free_parts_of_two_gpus_do_not_add_up():
    result = outcome([gpu_host("a", "T4", "T4")], [gpu_service("ml", 3, share=600)])
    assert device_shares(result) == [{"gpu0": 600}, {"gpu1": 600}]
    assert "gpu0 has 0.4 free" in reasons(result, "ml")[2]


def test_instances_that_share_a_gpu_can_all_be_replaced_at_once():
    snapshot = outcome([gpu_host("a", "T4")], [gpu_service("ml", 3, share=300)])
    redefine(snapshot, "ml", instances=2, change_options=("restartAllOnInstanceChanged",))
    result = preview(snapshot, 0)
    assert [action.kind for action in result.actions] == ["stop", "replace", "replace"]
    assert device_shares(result.outcome) == [{"gpu0": 300}] * 2


def test_a_gang_that_shares_several_gpus_takes_them_evenly():
    gang = replace(gpu_service("ml", 3, count=2, share=500), gang=True)
    assert len(device_shares(outcome([gpu_host("a", "T4", "T4", "T4")], [gang]))) == 3


def test_count_all_takes_every_gpu_of_the_chosen_host():
    hosts = [gpu_host("a", "T4"), gpu_host("b", "T4", "T4", "A10"), host("c")]
    result = outcome(hosts, [gpu_service("ml", 3, every=True)])
    assert sorted(map(len, device_shares(result))) == [1, 3]
    assert list(reasons(result, "ml")) == [2]


def test_services_that_ask_for_a_share_of_all_gpus_run_together():
    services = [gpu_service(name, share=1, every=True) for name in ("chat", "speech")]
    assert (
        device_shares(outcome([gpu_host("a", "T4", "T4")], services))
        == [{"gpu0": 1, "gpu1": 1}] * 2
    )


def test_count_all_is_refused_if_any_gpu_of_the_host_is_taken():
    services = [replace(gpu_service("own"), priority=1), gpu_service("rest", share=1, every=True)]
    result = outcome([gpu_host("a", "T4", "T4")], services)
    assert device_shares(result) == [{"gpu0": 1000}]
    assert "gpu0 is held by default.own/0" in reasons(result, "rest")[0]


def test_a_device_that_docker_cannot_find_is_refused_in_the_plan():
    without_path = host("a", devices=(Device("fpga0", "fpga"),), runtimes=("docker", "process"))
    with_cdi_name = host("b", devices=(Device("fpga0", "fpga", cdi="vendor.com/fpga=0"),))
    task = Task(image="solver", devices=(DeviceRequest("fpga"),))
    [reason] = reasons(outcome([without_path], [service("solver", 1, task)]), "solver").values()
    assert "a cannot pass fpga0 to a container (give it a `path` or a `cdi` name" in reason
    assert [
        assignment.host
        for assignment in outcome(
            [without_path, with_cdi_name], [service("s", 2, task)]
        ).assignments()
    ] == ["b"]
    process = replace(task, image="", command="solve")
    with_driver = replace(task, devices=(DeviceRequest("fpga", driver="vendor"),))
    for usable in (process, with_driver):
        assert device_shares(outcome([without_path], [service("solver", 1, usable)])) == [
            {"fpga0": 1000}
        ]
