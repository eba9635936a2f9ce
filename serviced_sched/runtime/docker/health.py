"""An image's own HEALTHCHECK. The worker runs it, so Docker's copy of it stays switched off."""

from docker import APIClient
from docker.errors import NotFound

from serviced_sched.model.task import HealthCheck

_NANOSECONDS = 1e9
# Docker's defaults.
_PERIOD, _RETRIES, _SHELL = 30.0, 3, ("/bin/sh", "-c")


def image_check(api: APIClient, image: str) -> HealthCheck | None:
    try:
        config = api.inspect_image(image).get("Config") or {}  # type: ignore[no-untyped-call, unused-ignore]
    except NotFound:  # removed by force from under its container
        return None
    check = config.get("Healthcheck") or {}
    match check.get("Test"):
        case ["CMD", *words] if words:
            test = tuple(words)
        case ["CMD-SHELL", *words] if words:
            test = (*(config.get("Shell") or _SHELL), *words)
        case _:
            return None
    return HealthCheck(
        test=test,
        interval=check.get("Interval", 0) / _NANOSECONDS or _PERIOD,
        timeout=check.get("Timeout", 0) / _NANOSECONDS or _PERIOD,
        retries=check.get("Retries") or _RETRIES,
        start_period=check.get("StartPeriod", 0) / _NANOSECONDS,
        start_interval=check.get("StartInterval", 0) / _NANOSECONDS,
    )
