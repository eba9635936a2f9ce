"""Commands that the leader gives at set times."""

from typing import Literal

from serviced_sched.model.value import Value

ScheduledAction = Literal["start", "stop", "restart", "scale", "rebalance"]


class Schedule(Value, frozen=True):
    """Exactly one of `at` and `cron` is set."""

    name: str
    action: ScheduledAction
    app: str = ""  # empty for a rebalance
    services: tuple[str, ...] = ()  # names within the app; empty for all of it
    instances: int = 0  # to scale to
    at: float | None = None
    cron: str = ""
    timezone: str = "UTC"
    by: str = ""  # the token that made it
    # Occurrences up to here have been dealt with. It is stored together with their effect.
    handled: float = 0.0
