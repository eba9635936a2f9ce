"""Commands that the leader runs at set times."""

from typing import Literal

from serviced_sched.model.value import Value

ScheduledAction = Literal["start", "stop", "restart", "scale", "rebalance"]
ScheduleOutcome = Literal["", "fired", "skipped", "missed", "failed"]

DEFAULT_ZONE = "UTC"


class Schedule(Value, frozen=True):
    """A command and when to run it. Exactly one of `at` and `cron` is set."""

    name: str  # APP.NAME, so that each app has its own names; only NAME for a rebalance
    action: ScheduledAction
    app: str = ""  # empty for a rebalance
    services: tuple[str, ...] = ()  # names within the app; empty for all its services
    instances: int = 0  # the count to scale to
    at: float | None = None
    cron: str = ""
    timezone: str = DEFAULT_ZONE
    by: str = ""  # the name of the token that added it
    # The occurrences up to this time have been handled. It is stored together with their effect.
    handled: float = 0.0
    # The result of the occurrence at `handled`. It is empty before the first one.
    outcome: ScheduleOutcome = ""
    message: str = ""
    # Services that got a manual command while an occurrence was overdue, each with the time.
    overridden: tuple[tuple[str, float], ...] = ()
