"""Swarm's constraints and preferences, as a requirement and a spread.

`deploy`: how many instances run, and how they are updated.

What a service reserves and may use, from `deploy.resources` or the older keys beside it.
"""

import glob
import re

from serviced_sched.formats.compose.keys import check_keys, note
from serviced_sched.formats.compose.mounts import host_devices
from serviced_sched.formats.compose.nodes import Node, given
from serviced_sched.formats.compose.notes import Topic
from serviced_sched.formats.native.devices import CDI_NAME
from serviced_sched.formats.native.source import quoted
from serviced_sched.model.devices import WHOLE
from serviced_sched.model.names import SWARM_ROLE, SWARM_SYSTEM
from serviced_sched.model.service import BY_HOST, PER_HOST

_CONSTRAINT = re.compile(r'([\w./-]+)\s*(==|!=)([^"]+)')
_LABEL = re.compile(r"(?:node|engine)\.labels\.(.+)", re.IGNORECASE)
_WORD = re.compile(r"[\w./-]+")
_OTHER_ROLE = {"manager": "worker", "worker": "manager"}


def placement_keys(placement: Node) -> dict[str, object]:
    check_keys(placement, "constraints preferences max_replicas_per_node")
    constraints, most = placement["constraints"], placement["max_replicas_per_node"]
    terms = dict.fromkeys(map(_term, constraints.items()))
    labels = {_spread(entry): entry for entry in placement["preferences"].items()}
    return {
        "requires": constraints.holding(" and ".join(terms)),
        "spread": [entry.holding(label) for label, entry in labels.items()],
        "max_per_host": None if most.text("0") == "0" else most,
    }


def _term(constraint: Node) -> str:
    if not (found := _CONSTRAINT.fullmatch(constraint.text().strip())):
        raise constraint.refusal(
            f"{quoted(constraint.text())} is not a constraint; write it like node.labels.zone == a"
        )
    attribute, is_equal, value = found[1], found[2] == "==", found[3].strip()
    if label := _LABEL.fullmatch(attribute):
        return _comparison(f"labels.{label[1]}", is_equal, value)
    # A role or a system is told by what it is not, so that a host with no such label will do.
    match attribute.lower(), value.lower():
        case "node.hostname", _:
            return _comparison("name", is_equal, value)
        case "node.role", role if role in _OTHER_ROLE:
            note(constraint, Topic.ROLE, str(constraint.path[1]))
            return f"{SWARM_ROLE} != {_OTHER_ROLE[role] if is_equal else role}"
        case "node.role", _:
            raise constraint.refusal(f"{quoted(value)} is neither manager nor worker")
        case "node.platform.os", "linux":
            return _comparison(SWARM_SYSTEM, not is_equal, "windows")
        case ("node.platform.os" | "node.platform.arch") as name, lowered:
            return _comparison(name, is_equal, lowered)
    raise constraint.refusal(
        f"hosts have no {attribute} here; use node.hostname, node.role or node.labels.NAME"
    )


def _comparison(name: str, is_equal: bool, value: str) -> str:
    literal = value if _WORD.fullmatch(value) else f'"{glob.escape(value)}"'
    return f"{name} {'=' if is_equal else '!='} {literal}"


def _spread(preference: Node) -> str:
    check_keys(preference, "spread")
    attribute = preference["spread"].text().strip()
    if label := _LABEL.fullmatch(attribute):
        return label[1]
    if attribute.lower() in ("node.hostname", "node.id"):
        return BY_HOST
    raise preference["spread"].refusal(
        f"{quoted(attribute)} is not a label; write it like node.labels.zone"
    )


_READ = "mode replicas labels resources placement update_config rollback_config restart_policy"
_UPDATE = "parallelism delay failure_action monitor max_failure_ratio order"


def deploy_keys(service: Node) -> dict[str, object]:
    deploy = service["deploy"]
    check_keys(deploy, f"{_READ} endpoint_mode")
    update, rollback = deploy["update_config"], deploy["rollback_config"]
    check_keys(update, _UPDATE)
    check_keys(rollback, _UPDATE)
    return {
        "instances": _instances(deploy, service["scale"]),
        "endpoint_mode": deploy["endpoint_mode"],
        "update_config": update,
        "rollback_config": rollback,
        **placement_keys(deploy["placement"]),
    }


def _instances(deploy: Node, scale: Node) -> Node:
    mode, replicas = deploy["mode"], deploy["replicas"] or scale
    if scale and scale.text() != replicas.text():
        raise scale.refusal("differs from deploy.replicas; keep one of them")
    match mode.text("replicated"):
        case "replicated" | "replicated-job":
            return replicas
        case "global" | "global-job":
            if replicas:
                raise replicas.refusal("a global service runs once on each host; remove this count")
            return mode.holding(PER_HOST)
        case other:
            raise mode.refusal(f"{quoted(other)} is neither replicated nor global")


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
