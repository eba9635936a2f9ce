"""The logs that workers keep of removed containers, and the time stamps of log lines."""

import re
import time
from datetime import datetime
from functools import lru_cache

from serviced_sched.model.report import AssignmentReport
from serviced_sched.model.value import Value

DEFAULT_KEPT_BYTES = 200 * 1024**2  # on each worker
MIN_KEPT_BYTES = 1024**2
NANOSECONDS = 10**9

# A stamp is Docker's: UTC with nine digits, and then a space. Stamps sort as their times do.
STAMP = re.compile(rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}Z ")
STAMP_BYTES = 31


class KeptLog(Value, frozen=True):
    """Describes the kept output of one container. Its times are by its own host's clock."""

    service: str  # the service's key
    index: int
    serial: int
    ended_at: float
    number: int = 1  # An assignment has several containers if an unhealthy one was replaced.
    cluster: str = ""
    container: str = ""
    revision: str = ""
    started_at: float | None = None  # of its latest run
    exit_code: int | None = None  # of its latest exit before it was stopped
    failed: bool = False
    was_lost: bool = False  # It was replaced while its host was away, at some time before its end.
    size: int = 0
    is_complete: bool = True  # Otherwise its first lines, or all, are missing.


class KeptLogList(Value, frozen=True):
    now: float  # by the worker's clock
    logs: list[KeptLog]


def has_failed(report: AssignmentReport) -> bool:
    """Whether the container has exited with an error, could not start, or is unhealthy."""
    return bool(report.failures or report.exit_code) or report.health == "unhealthy"


def format_stamp(nanoseconds: int) -> bytes:
    seconds, fraction = divmod(nanoseconds, NANOSECONDS)
    return b"%s.%09dZ " % (_format_second(seconds), fraction)


def parse_stamp(stamp: bytes) -> int:
    """Returns the nanoseconds since 1970."""
    return _parse_second(stamp[:19]) * NANOSECONDS + int(stamp[20:29])


def split_stamp(line: bytes) -> tuple[bytes, bytes]:
    """Returns a line's stamp, which is empty if it has none, and its text."""
    return (line[:STAMP_BYTES], line[STAMP_BYTES:]) if STAMP.match(line) else (b"", line)


@lru_cache(maxsize=16)
def _format_second(seconds: int) -> bytes:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)).encode()


@lru_cache(maxsize=16)
def _parse_second(text: bytes) -> int:
    return int(datetime.fromisoformat(f"{text.decode()}Z").timestamp())
