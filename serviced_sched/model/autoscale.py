"""A service's autoscaling policy, and what the leader reports about following it."""

import re
from typing import Literal
from urllib.parse import urlsplit

from serviced_sched.model.value import Value

MAX_QUERY_LENGTH = 2000  # characters
_URL_TEXT = re.compile(r"[\w.:/~%\[\]-]{1,500}", re.ASCII)

NO_PROMETHEUS = "no Prometheus is set; have an administrator run `config set prometheus-url URL`"

# An amount for each instance, in millicores or bytes, or a percentage like "70%". 0 means none.
Target = int | str

AutoscaleState = Literal[
    "steady",
    "measuring",  # No instance has been ready for long enough yet.
    "surplus",  # It has more instances than it needs, and waits for that to last.
    "no-data",
    "at-max",
    "quota",
    "no-room",  # Placement would refuse a further instance.
    "pending",  # Some of its present instances cannot be placed.
    "refused",  # `scale` would refuse the new count.
    "held",
    "brake",
    "inactive",  # It is stopped, paused or scaled to 0.
]
# In these states something keeps the count from following the load, so an operator should know.
BLOCKED_STATES: tuple[AutoscaleState, ...] = (
    "no-data",
    "at-max",
    "quota",
    "no-room",
    "pending",
    "refused",
    "held",
    "brake",
)


class Autoscale(Value, frozen=True):
    """What a service's count follows. With several targets, the one that needs most wins."""

    cpu: Target = 0
    memory: Target = 0
    query: str = ""  # PromQL for the load of the whole service
    per_instance: float = 0.0  # how much of the query's value one instance should take
    warmup: float = 5.0  # An instance's use is ignored for this long after it becomes ready.
    down_after: float = 300.0  # how long the load must stay low before each step down


class AutoscaleStatus(Value, frozen=True):
    """It has no figures that follow the load, so that it is seldom written."""

    state: AutoscaleState = "measuring"
    reason: str = "no instance has been measured yet"
    last_change: str = ""  # the last decision, with its reason
    changed: float | None = None  # when that was made


NOT_MEASURED = AutoscaleStatus()


def amount_of(target: Target, whole: int) -> float:
    """Returns the target as an amount, given what a percentage is of."""
    return whole * int(target.removesuffix("%")) / 100 if isinstance(target, str) else target


def parse_prometheus_url(text: str) -> str:
    """Returns the address without a last slash. Empty text means that there is no Prometheus."""
    if not text:
        return ""
    if "@" in text:
        raise ValueError("must not hold a user or a password, since every token can read it")
    try:
        url = urlsplit(text)
        is_valid = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        is_valid = False
    if not (is_valid and _URL_TEXT.fullmatch(text)):
        raise ValueError("is not the address of a server; write it like http://10.0.0.5:9090")
    return text.rstrip("/")
