"""Whether the Docker daemon can be used, asked just as the runtime would ask."""

from math import ceil
from typing import NamedTuple

from serviced_sched.runtime.docker.engine import Engine
from serviced_sched.runtime.interface import RuntimeFailure


class Daemon(NamedTuple):
    version: str = ""
    api_version: str = ""
    problem: str = ""  # why it did not say
    denied: bool = False  # this user may not open its socket


def probe_daemon(timeout: float) -> Daemon:
    try:
        with Engine().session("ask Docker for its version", ceil(timeout)) as api:
            return Daemon(str(api.version().get("Version", "")), api.api_version)
    except RuntimeFailure as error:
        return Daemon(problem=str(error), denied=_is_denial(error))


def _is_denial(error: BaseException | None) -> bool:
    while error and not isinstance(error, PermissionError):
        error = error.__cause__ or error.__context__
    return error is not None
