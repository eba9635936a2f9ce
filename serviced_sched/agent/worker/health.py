"""Runs health checks, and works out from their results whether a copy is healthy."""

import socket
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from string import punctuation
from urllib.parse import quote

from msgspec.structs import replace

from serviced_sched.agent.worker.lifecycle import Progress, is_in_future
from serviced_sched.model.quoted_output import EXIT_CODE, HEALTH_CHECK_FAILED
from serviced_sched.model.report import Health
from serviced_sched.model.task import HealthCheck
from serviced_sched.runtime.interface import CopyRef, Runtime, RuntimeFailure

STARTING_PROBE_INTERVAL = 0.5


@dataclass
class Attempt:
    """One run of a check. It is timed on its own thread, as the worker may see its end late."""

    started_at: float | None  # of the container that it checks
    check: HealthCheck
    seconds: float = 0.0

    def run(self, runtime: Runtime, ref: CopyRef, hide: Callable[[str], str]) -> None:
        began = time.monotonic()
        try:
            probe(runtime, ref, self.check, hide)
        finally:
            self.seconds = time.monotonic() - began


def probe(
    runtime: Runtime, ref: CopyRef, check: HealthCheck, hide: Callable[[str], str] = str
) -> None:
    """Raises RuntimeFailure unless the copy is healthy. `hide` masks secrets in its output."""
    try:
        if check.http:
            address = runtime.address(ref, check.http.port)
            with closing(HTTPConnection(*address, timeout=check.timeout)) as connection:
                connection.request("GET", quote(check.http.path, safe=punctuation))
                status = connection.getresponse().status
            if status >= 400:
                raise RuntimeFailure(f"GET {check.http.path} gave {status}")
        elif check.tcp:
            socket.create_connection(runtime.address(ref, check.tcp), check.timeout).close()
        else:
            code, output = runtime.execute(ref, check.test, check.timeout)
            if code:
                raise RuntimeFailure(
                    f"{EXIT_CODE} {code}" + (f": {hide(output)}" if output.strip() else "")
                )
    except (OSError, HTTPException) as error:
        port = check.http.port if check.http else check.tcp
        raise RuntimeFailure(f"port {port}: {hide(str(error))}") from None


def is_probe_due(progress: Progress, check: HealthCheck, now: float) -> bool:
    is_early = is_in_future(progress.next_probe, now, max(check.interval, check.start_interval))
    return progress.report.phase == "running" and not is_early


def after_probe(progress: Progress, attempt: Attempt, error: str | None, now: float) -> Progress:
    report, check = progress.report, attempt.check
    failures = 0 if error is None else progress.failed_probes + 1
    health: Health = report.health
    if error is None:
        health = "healthy"
    elif health == "starting" and not report.ready:
        # Probes are frequent at first, so a starting copy is allowed a time, not a number of tries.
        # That is the time that Docker's tries would take, each as slow as this one.
        allowance = check.start_period + check.retries * (check.interval + attempt.seconds)
        health = "unhealthy" if now - (report.started_at or now) > allowance else health
    elif failures >= check.retries:
        health = "unhealthy"
    interval = check.interval
    if health == "starting" and not report.ready:
        interval = check.start_interval or min(interval, STARTING_PROBE_INTERVAL)
    progress = replace(progress, failed_probes=failures, next_probe=now + interval)
    if health == report.health:  # keep the message, since each new one would be a write
        return progress
    message = f"{HEALTH_CHECK_FAILED}: {error}" if health == "unhealthy" else ""
    return progress.with_report(
        health=health,
        ready=health == "healthy",
        message=message,
        turned_unhealthy=report.health == "healthy",
    )
