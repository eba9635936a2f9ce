"""`deploy`: how many instances run, and how they are updated and restarted."""

from serviced_sched.formats.compose.keys import check_keys, ignore
from serviced_sched.formats.compose.nodes import Node
from serviced_sched.formats.compose.notes import Topic
from serviced_sched.formats.compose.placement import placement_keys
from serviced_sched.formats.native.source import quoted
from serviced_sched.model.service import PER_HOST

_READ = "mode replicas labels resources placement update_config rollback_config restart_policy"
_UPDATE = "parallelism delay failure_action monitor max_failure_ratio order"


def deploy_keys(service: Node) -> dict[str, object]:
    deploy = service["deploy"]
    check_keys(deploy, f"{_READ} endpoint_mode")
    if deploy["endpoint_mode"].text("dnsrr") != "dnsrr":
        ignore(deploy["endpoint_mode"])
    _note_restarts(service["restart"], deploy["restart_policy"])
    update, rollback = deploy["update_config"], deploy["rollback_config"]
    check_keys(update, _UPDATE)
    check_keys(rollback, _UPDATE)
    if any(node.plain() != update[key].plain() for key, node in rollback.entries().items()):
        ignore(rollback, Topic.ROLLBACK)
    return {
        "instances": _instances(deploy, service["scale"]),
        "update_config": update,
        **placement_keys(deploy["placement"]),
    }


def _instances(deploy: Node, scale: Node) -> Node:
    mode, replicas = deploy["mode"], deploy["replicas"] or scale
    if scale and scale.text() != replicas.text():
        raise scale.refusal("differs from deploy.replicas; keep one of them")
    match mode.text("replicated"):
        case "replicated":
            return replicas
        case "global" if replicas:
            raise replicas.refusal("a global service runs once on each host; remove this count")
        case "global":
            return mode.holding(PER_HOST)
        case "replicated-job" | "global-job":
            raise mode.refusal(
                "nothing runs to completion here, as an instance that exits is restarted; "
                "run the job with `docker run`, and leave it out with a profile"
            )
        case other:
            raise mode.refusal(f"{quoted(other)} is neither replicated nor global")


def _note_restarts(restart: Node, policy: Node) -> None:
    check_keys(policy, "condition", "delay max_attempts window", Topic.RESTART)
    for node, always, others in (
        (restart, ("always", "unless-stopped"), ("no", "on-failure")),
        (policy["condition"], ("any",), ("none", "on-failure")),
    ):
        word = node.text(always[0]).partition(":")[0]
        if word in others or word == "false":
            ignore(node, Topic.RESTART, node.text())
        elif word not in always:
            raise node.refusal(f"{quoted(word)} is not one of {', '.join((*always, *others))}")
