"""`deploy`: how many instances run, and how they are updated."""

from serviced_sched.formats.compose.keys import check_keys
from serviced_sched.formats.compose.nodes import Node
from serviced_sched.formats.compose.placement import placement_keys
from serviced_sched.formats.native.source import quoted
from serviced_sched.model.service import PER_HOST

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
