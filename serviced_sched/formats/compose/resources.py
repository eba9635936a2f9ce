"""What a service reserves and may use, from `deploy.resources` or the older keys beside it."""

from serviced_sched.formats.compose.keys import check_keys, note
from serviced_sched.formats.compose.nodes import Node, given
from serviced_sched.formats.compose.notes import Topic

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
    devices = [
        *map(_cards, (*reserved["devices"].items(), *gpus.items())),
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
    }


def _cards(request: Node) -> Node:
    check_keys(request, "capabilities count device_ids", "driver options")
    capabilities = [capability.text() for capability in request["capabilities"].items()]
    kind = next((kind for kind in _KINDS if kind in capabilities), _KINDS[0])
    count = request["count"]
    if count.text("all") in ("all", "-1"):
        note(request, Topic.CARDS, str(request.path[1]))
        count = count.holding(len(request["device_ids"].items()) or 1)
    return request.holding({"kind": kind, "count": count})


def _generic(resource: Node) -> Node:
    check_keys(resource, "discrete_resource_spec")
    spec = resource["discrete_resource_spec"]
    check_keys(spec, "kind value")
    return spec.holding(given(kind=spec["kind"], count=spec["value"]))
