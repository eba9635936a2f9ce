"""Translates `deploy`: replicas, updates, placement, resources and devices.

It also reads the older service keys that mean the same, such as `mem_limit` and `scale`.
"""

import glob
import re

from serviced_sched.formats.compose.keys import (
    NATIVE_KEYS,
    check_keys,
    warn,
)
from serviced_sched.formats.compose.value_tree import Node, drop_empty
from serviced_sched.formats.compose.warnings import Topic
from serviced_sched.formats.native.devices import CDI_NAME
from serviced_sched.formats.native.source import quote
from serviced_sched.model.devices import WHOLE
from serviced_sched.model.names import SWARM_ROLE, SWARM_SYSTEM
from serviced_sched.model.service import BY_HOST, PER_HOST

_CONSTRAINT = re.compile(r'([\w./-]+)\s*(==|!=)([^"]+)')
_LABEL = re.compile(r"(?:node|engine)\.labels\.(.+)", re.IGNORECASE)
_WORD = re.compile(r"[\w./-]+")
_OTHER_ROLE = {"manager": "worker", "worker": "manager"}

_DEPLOY_KEYS = (
    "mode replicas labels resources placement update_config rollback_config restart_policy"
)
_UPDATE_KEYS = "parallelism delay failure_action monitor max_failure_ratio order"

_DEVICE_KINDS = ("gpu", "tpu")
# A generic resource of such a kind, like NVIDIA-GPU, is a device. One like `output` is not.
_ACCELERATOR = re.compile(r"[gt]pus?(?![a-z])", re.IGNORECASE)
_CDI_GPU = re.compile(r"[\w.-]+/gpu=")


def translate_deploy(service: Node) -> dict[str, object]:
    deploy = service["deploy"]
    check_keys(deploy, f"{_DEPLOY_KEYS} endpoint_mode max_concurrent")
    update, rollback = deploy["update_config"], deploy["rollback_config"]
    check_keys(update, _UPDATE_KEYS)
    check_keys(rollback, _UPDATE_KEYS)
    return {
        "instances": _translate_replicas(deploy, service["scale"]),
        "endpoint_mode": deploy["endpoint_mode"],
        "update_config": update,
        "rollback_config": rollback,
        **_translate_placement(deploy["placement"]),
    }


def ends(service: Node) -> bool:
    """Returns whether the service is a Swarm job, or has `batch` or `schedule`."""
    return _is_job(service) or bool(service[NATIVE_KEYS]["batch"]) or is_scheduled(service)


def is_scheduled(service: Node) -> bool:
    return service[NATIVE_KEYS]["schedule"].plain() not in (None, "")


def translate_job(service: Node) -> dict[str, Node]:
    """Returns the `batch` of a Swarm job, with the service's own `batch` keys added.

    Its `replicas` become `instances`, which is the default for `completions`.
    """
    limit, own = service["deploy"]["max_concurrent"], service[NATIVE_KEYS]["batch"]
    if not _is_job(service):
        if limit:
            raise limit.error("is only for jobs; add `mode: replicated-job`, or remove it")
        return {}
    keys = {"completions": own} if own.is_text else own.entries()
    return {"batch": (own or service["deploy"]).with_value(drop_empty(parallelism=limit) | keys)}


def _is_job(service: Node) -> bool:
    return service["deploy"]["mode"].text("").endswith("-job")


def translate_resources(service: Node) -> dict[str, object]:
    resources = service["deploy"]["resources"]
    limits, reserved = resources["limits"], resources["reservations"]
    check_keys(resources, "limits reservations")
    check_keys(limits, "cpus memory pids")
    check_keys(reserved, "cpus memory devices generic_resources")
    pids = limits["pids"] or service["pids_limit"]
    memory = limits["memory"] or service["mem_limit"]
    gpus = service["gpus"]
    if gpus.is_text:
        gpus = gpus.with_value([{"count": gpus}])
    requests = [*reserved["devices"].items(), *gpus.items()]
    by_cdi = [request for request in requests if request["driver"].text("") == "cdi"]
    named = [name for request in by_cdi for name in request["device_ids"].items()]
    for request in by_cdi:
        check_keys(request, "driver capabilities device_ids")
        if not request["device_ids"].items():
            raise request.error("names no device; list CDI names in `device_ids`")
    files = _translate_host_devices(
        service["devices"].with_value([*service["devices"].items(), *named])
    ).items()
    generic = list(map(_translate_generic_resource, reserved["generic_resources"].items()))
    devices = [
        *(_translate_device_request(request) for request in requests if request not in by_cdi),
        *filter(_is_accelerator, generic),
    ]
    # The last one, from an override, wins.
    by_kind = {device["kind"].text(): device for device in devices}
    return {
        "cpu": reserved["cpus"],
        "memory": reserved["memory"] or service["mem_reservation"],
        "resources": {
            each["kind"].text(): each["count"] for each in generic if not _is_accelerator(each)
        },
        "limits": drop_empty(
            cpu=limits["cpus"] or service["cpus"],
            memory=None if memory.text("") == "-1" else memory,
            pids=None if pids.text("") == "-1" else pids,
        ),
        "devices": [device for device in by_kind.values() if device["count"].text("") != "0"],
        "host_devices": [file for file in files if not CDI_NAME.fullmatch(file.text())],
        "cdi_devices": [file for file in files if CDI_NAME.fullmatch(file.text())],
    }


def _translate_placement(placement: Node) -> dict[str, object]:
    check_keys(placement, "constraints preferences max_replicas_per_node")
    constraints, max_replicas = placement["constraints"], placement["max_replicas_per_node"]
    terms = dict.fromkeys(map(_translate_constraint, constraints.items()))
    labels = {_translate_preference(entry): entry for entry in placement["preferences"].items()}
    return {
        "requires": constraints.with_value(" and ".join(terms)),
        "spread": [entry.with_value(label) for label, entry in labels.items()],
        "max_per_host": None if max_replicas.text("0") == "0" else max_replicas,
    }


def _translate_constraint(constraint: Node) -> str:
    if not (found := _CONSTRAINT.fullmatch(constraint.text().strip())):
        raise constraint.error(
            f"{quote(constraint.text())} is not a constraint; write it like node.labels.zone == a"
        )
    attribute, is_equal, value = found[1], found[2] == "==", found[3].strip()
    if label := _LABEL.fullmatch(attribute):
        return _format_comparison(f"labels.{label[1]}", is_equal, value)
    # A role or an operating system is tested by excluding the other one, so that a host without
    # that label matches.
    match attribute.lower(), value.lower():
        case "node.hostname", _:
            return _format_comparison("name", is_equal, value)
        case "node.role", role if role in _OTHER_ROLE:
            warn(constraint, Topic.ROLE, str(constraint.path[1]))
            return f"{SWARM_ROLE} != {_OTHER_ROLE[role] if is_equal else role}"
        case "node.role", _:
            raise constraint.error(f"{quote(value)} is neither manager nor worker")
        case "node.platform.os", "linux":
            return _format_comparison(SWARM_SYSTEM, not is_equal, "windows")
        case ("node.platform.os" | "node.platform.arch") as name, lowered:
            return _format_comparison(name, is_equal, lowered)
    raise constraint.error(
        f"hosts have no {attribute} here; use node.hostname, node.role or node.labels.NAME"
    )


def _format_comparison(name: str, is_equal: bool, value: str) -> str:
    literal = value if _WORD.fullmatch(value) else f'"{glob.escape(value)}"'
    return f"{name} {'=' if is_equal else '!='} {literal}"


def _translate_preference(preference: Node) -> str:
    check_keys(preference, "spread")
    attribute = preference["spread"].text().strip()
    if label := _LABEL.fullmatch(attribute):
        return label[1]
    if attribute.lower() in ("node.hostname", "node.id"):
        return BY_HOST
    raise preference["spread"].error(
        f"{quote(attribute)} is not a label; write it like node.labels.zone"
    )


def _translate_replicas(deploy: Node, scale: Node) -> Node:
    mode, replicas = deploy["mode"], deploy["replicas"] or scale
    if scale and scale.text() != replicas.text():
        raise scale.error("differs from deploy.replicas; keep one of them")
    match mode.text("replicated"):
        case "replicated" | "replicated-job":
            return replicas
        case "global" | "global-job":
            if replicas:
                raise replicas.error("a global service runs once on each host; remove this count")
            return mode.with_value(PER_HOST)
        case other:
            raise mode.error(f"{quote(other)} is neither replicated nor global")


def _translate_device_request(request: Node) -> Node:
    check_keys(request, "capabilities count device_ids driver options")
    if request["device_ids"].items():
        raise request["device_ids"].error(
            "the scheduler chooses the devices here; give a `count` instead, "
            "and list in each agent's `device` setting only those that it may use"
        )
    capabilities = [capability.text() for capability in request["capabilities"].items()]
    kind = next((kind for kind in _DEVICE_KINDS if kind in capabilities), _DEVICE_KINDS[0])
    count = request["count"]
    amount = {"count": count}
    if count.text("all") in ("all", "-1"):
        # In Compose several services may each ask for all, so each takes the smallest share.
        amount = {"count": count.with_value("all"), "share": count.with_value(str(1 / WHOLE))}
    driver = request["driver"]
    # Docker chooses the nvidia driver by itself.
    is_usual = (kind, driver.text("")) == ("gpu", "nvidia")
    passed_on = drop_empty(
        capabilities=request["capabilities"],
        driver=None if is_usual else driver,
        options=request["options"],
    )
    return request.with_value({"kind": kind} | amount | passed_on)


def _translate_generic_resource(resource: Node) -> Node:
    check_keys(resource, "discrete_resource_spec")
    spec = resource["discrete_resource_spec"]
    check_keys(spec, "kind value")
    return spec.with_value({"kind": spec["kind"], "count": spec["value"] or spec.with_value("1")})


def _is_accelerator(resource: Node) -> bool:
    return bool(_ACCELERATOR.search(resource["kind"].text()))


def _translate_host_devices(entries: Node) -> Node:
    by_target: dict[str, Node] = {}
    for entry in entries.items():
        if not entry.is_text:
            check_keys(entry, "source target permissions")
            source = entry["source"].text()
            words = (source, entry["target"].text(source), entry["permissions"].text("rwm"))
            entry = entry.with_value(":".join(words))
        if _CDI_GPU.match(entry.text()):
            raise entry.error("the scheduler chooses the GPUs here; write `gpus: all` instead")
        paths = [part for part in entry.text().split(":") if part.startswith("/")]
        by_target[paths[-1] if paths else entry.text()] = entry
    return entries.with_value(list(by_target.values()))
