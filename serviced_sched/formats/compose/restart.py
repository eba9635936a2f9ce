"""What follows when a container exits: `restart`, `restart_policy` and the job modes."""

from serviced_sched.formats.compose.keys import NATIVE_KEYS, check_keys, period
from serviced_sched.formats.compose.nodes import Node, given
from serviced_sched.formats.native.source import quoted

_CONDITIONS = {"always": "any", "unless-stopped": "any", "no": "none", "on-failure": "on-failure"}


def is_job(service: Node) -> bool:
    return service["deploy"]["mode"].text("").endswith("-job")


def completes(service: Node) -> bool:
    """Whether exiting with 0 ends its work. With only `deploy` it is restarted, as in Swarm."""
    if service[NATIVE_KEYS]["restart_policy"]:
        return False
    if (policy := restart_policy(service)) and policy["condition"]:
        return policy["condition"].text() != "any"
    return not service["deploy"]


def restart_policy(service: Node) -> Node | None:
    """With neither key a failure is restarted. As in Compose, `deploy` wins."""
    restart, policy = service["restart"], service["deploy"]["restart_policy"]
    check_keys(policy, "condition delay max_attempts window")
    keys = _short_form(restart) | given(
        **{key: policy[key] for key in ("condition", "delay", "max_attempts")},
        window=period(policy["window"]),
    )
    return (policy or restart).holding(keys) if keys else None


def _short_form(restart: Node) -> dict[str, object]:
    if not restart.text(""):
        return {}
    word, _, attempts = restart.text().partition(":")
    if not (condition := _CONDITIONS.get("no" if word == "false" else word)):
        raise restart.refusal(f"{quoted(word)} is not one of {', '.join(_CONDITIONS)}")
    return given(
        condition=restart.holding(condition), max_attempts=restart.holding(attempts or None)
    )
