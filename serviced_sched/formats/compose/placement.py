"""Swarm's constraints and preferences, as a requirement and a spread."""

import glob
import re

from serviced_sched.formats.compose.keys import check_keys, note
from serviced_sched.formats.compose.nodes import Node
from serviced_sched.formats.compose.notes import Topic
from serviced_sched.formats.native.source import quoted
from serviced_sched.model.names import SWARM_ROLE, SWARM_SYSTEM
from serviced_sched.model.service import BY_HOST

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
