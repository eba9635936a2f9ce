"""What a service reserves and may use, from `deploy.resources` or the older keys beside it."""

from serviced_sched.formats.compose.keys import check_keys
from serviced_sched.formats.compose.mounts import host_devices
from serviced_sched.formats.compose.nodes import Node, given
from serviced_sched.formats.native.devices import CDI_NAME
from serviced_sched.model.devices import WHOLE

_KINDS = ("gpu", "tpu")


def resource_keys(service: Node) -> dict[str, object]:
    resources = service["deploy"]["resources"]
    limits, reserved = resources["limits"], resources["reservations"]
    check_keys(resources, "limits reservations")
    check_keys(limits, "cpus memory pids")
    check_keys(reserved, "cpus memory devices generic_resources")
    pids = limits["pids"] or service["pids_limit"]
    memory = limits["memory"] or service["mem_limit"]
    gpus = service["gpus"]
    if gpus.is_text:
        gpus = gpus.holding([{"count": gpus}])
    requests = [*reserved["devices"].items(), *gpus.items()]
    by_cdi = [request for request in requests if request["driver"].text("") == "cdi"]
    named = [name for request in by_cdi for name in request["device_ids"].items()]
    for request in by_cdi:
        check_keys(request, "driver capabilities device_ids")
        if not request["device_ids"].items():
            raise request.refusal("names no device; list CDI names in `device_ids`")
    files = host_devices(service["devices"].holding([*service["devices"].items(), *named])).items()
    devices = [
        *(_cards(request) for request in requests if request not in by_cdi),
        *map(_generic, reserved["generic_resources"].items()),
    ]
    by_kind = {device["kind"].text(): device for device in devices}  # an override's comes last
    return {
        "cpu": reserved["cpus"],
        "memory": reserved["memory"] or service["mem_reservation"],
        "limits": given(
            cpu=limits["cpus"] or service["cpus"],
            memory=None if memory.text("") == "-1" else memory,
            pids=None if pids.text("") == "-1" else pids,
        ),
        "devices": [device for device in by_kind.values() if device["count"].text("") != "0"],
        "host_devices": [file for file in files if not CDI_NAME.fullmatch(file.text())],
        "cdi_devices": [file for file in files if CDI_NAME.fullmatch(file.text())],
    }


def _cards(request: Node) -> Node:
    check_keys(request, "capabilities count device_ids driver options")
    if request["device_ids"].items():
        raise request["device_ids"].refusal(
            "the scheduler chooses the devices here; give a `count` instead, "
            "and list in each agent's `device` setting only those that it may use"
        )
    capabilities = [capability.text() for capability in request["capabilities"].items()]
    kind = next((kind for kind in _KINDS if kind in capabilities), _KINDS[0])
    count = request["count"]
    amount = {"count": count}
    if count.text("all") in ("all", "-1"):
        # In Compose several services may each ask for all, so each takes the smallest share.
        amount = {"count": count.holding("all"), "share": count.holding(str(1 / WHOLE))}
    driver = request["driver"]
    is_usual = (kind, driver.text("")) == ("gpu", "nvidia")  # Docker chooses that one by itself
    passed_on = given(
        capabilities=request["capabilities"],
        driver=None if is_usual else driver,
        options=request["options"],
    )
    return request.holding({"kind": kind} | amount | passed_on)


def _generic(resource: Node) -> Node:
    check_keys(resource, "discrete_resource_spec")
    spec = resource["discrete_resource_spec"]
    check_keys(spec, "kind value")
    return spec.holding(given(kind=spec["kind"], count=spec["value"]))
