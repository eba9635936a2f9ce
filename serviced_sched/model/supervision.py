"""What a worker needs to know about a service besides its task.

These settings are stored in each assignment, so changing them replaces no container.
"""

from typing import Literal

from msgspec.structs import replace

from serviced_sched.model.task import HealthCheck
from serviced_sched.model.value import Value, defaults_of

PermitKind = Literal["restart", "start"]


class ImageCheck(Value, frozen=True, gc=False):
    """The timings for running the image's HEALTHCHECK. Zero keeps the image's own timing."""

    interval: float = 0.0
    timeout: float = 0.0
    retries: int = 0
    start_period: float = 0.0
    start_interval: float = 0.0

    def adjust(self, check: HealthCheck) -> HealthCheck:
        timings = {name: getattr(self, name) for name, _ in defaults_of(ImageCheck)}
        return replace(check, **{name: value for name, value in timings.items() if value})


class Supervision(Value, frozen=True, gc=False):
    image_check: ImageCheck | None = None
    completes: bool = False
    # After a reboot, the worker restores the start order from these. Names are within the app.
    after_ready: tuple[str, ...] = ()
    after_started: tuple[str, ...] = ()
    start_level: int = 0
    disposable_data: bool = False
    sampled_often: bool = False  # Its count follows its use, so samples cannot wait.


NO_SUPERVISION = Supervision()


class Permit(Value, frozen=True, gc=False):
    """The leader's permission for a step that a worker cannot decide, because other hosts matter.

    `restart` lets the worker replace an unhealthy container. `start` ends its wait for
    dependencies.
    """

    kind: PermitKind
    # The report's `started_at` or `waiting_since`, so that a permit is used only once.
    request: float
    granted: float
