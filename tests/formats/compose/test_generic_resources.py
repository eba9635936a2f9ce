import pytest

from serviced_sched.model.devices import DeviceRequest


def reserving(*specs):
    listed = ", ".join(f"{{discrete_resource_spec: {{{spec}}}}}" for spec in specs)
    return f"deploy: {{resources: {{reservations: {{generic_resources: [{listed}]}}}}}}"


@pytest.mark.parametrize("kind", ["gpu", "NVIDIA-GPU", "GPUs", "vgpu", "tpu"])
def test_a_gpu_is_a_device(shop, kind):
    web = shop.web(reserving(f"kind: {kind}, value: 2"))
    assert (web.task.devices, web.resources) == ((DeviceRequest(kind, 2),), {})


def test_any_other_kind_is_a_named_resource_and_the_last_amount_wins(shop):
    specs = "kind: ssd, value: 1", "kind: output, value: 5000", "kind: seat", "kind: ssd, value: 0"
    web = shop.web(reserving(*specs))
    assert (web.task.devices, web.resources) == ((), {"output": 5000, "seat": 1})


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("kind: ssd, value: 1.5", "discrete_resource_spec.value: '1.5' is not an amount"),
        ("kind: a b, value: 1", "is not a valid name"),
        ("value: 1", "discrete_resource_spec.kind: "),
    ],
)
def test_a_bad_one_is_refused_at_its_line(shop, spec, message):
    shop.write_web(reserving(spec))
    assert shop.refusal().startswith("compose.yaml:4: ")
    assert message in shop.refusal()
