"""Compose's `pull_policy` and `pull_refresh_after`."""

import re

from serviced_sched.formats.compose.nodes import Node

_PERIOD = r"(?:[0-9]+[wdhms])+"
# These ask for the registry's image, checked at intervals. Here each `apply` checks it.
_REFRESHING = re.compile(rf"refresh|daily|weekly|every_{_PERIOD}")


def pull_policy(service: Node) -> Node:
    policy, period = service["pull_policy"], service["pull_refresh_after"]
    if period and policy.text("") != "refresh":
        raise period.refusal("needs `pull_policy: refresh`; add that, or remove this key")
    if period and not re.fullmatch(_PERIOD, period.text()):
        raise period.refusal("is not a period; write it like 12h or 1d")
    if policy.text("") == "build":
        raise policy.refusal(
            "images are not built here; run `docker compose build`, then write `never` to use "
            "the image on the hosts, or push it and write `always`"
        )
    return policy.holding("always") if _REFRESHING.fullmatch(policy.text("")) else policy
