"""Commands that the leader gives at set times."""

from typing import Literal

from serviced_sched.model.value import Value

ScheduledAction = Literal["start", "stop", "restart", "scale", "rebalance"]
ScheduleOutcome = Literal["", "fired", "skipped", "missed", "failed"]

DEFAULT_ZONE = "UTC"


class Schedule(Value, frozen=True):
    """Exactly one of `at` and `cron` is set."""

    name: str  # APP.NAME, so that each app has names of its own; a rebalance's is bare
    action: ScheduledAction
    app: str = ""  # empty for a rebalance
    services: tuple[str, ...] = ()  # names within the app; empty for all of it
    instances: int = 0  # to scale to
    at: float | None = None
    cron: str = ""
    timezone: str = DEFAULT_ZONE
    by: str = ""  # the token that made it
    # Occurrences up to here have been dealt with. It is stored together with their effect.
    handled: float = 0.0
    # What came of the occurrence at `handled`; empty before the first.
    outcome: ScheduleOutcome = ""
    message: str = ""
    # Services that got a manual command while an occurrence was overdue, each with the time.
    overridden: tuple[tuple[str, float], ...] = ()
