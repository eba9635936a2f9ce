"""Who may do what: tokens, and what each app is granted.

How a grant names things: by name, or by glob.
"""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Final, Literal

from serviced_sched.model.names import check_name
from serviced_sched.model.task import Task, Volume
from serviced_sched.model.value import Value

TokenRole = Literal["viewer", "operator", "admin"]
# Each gives root on a host.
Privilege = Literal[
    "privileged", "host-mounts", "host-network", "capabilities", "devices", "process"
]

ADMIN: Final = "admin"  # the name of the token that the schedulers are started with
EVERY_APP: Final = "*"  # its grant holds for each app that has none of its own
NO_NEW_PRIVILEGES: Final = "no-new-privileges"  # the one security option that only confines
_PRIORITY_LIMITS = ("nice", "rtprio")  # they let a process starve its host


def privileges_of(task: Task) -> list[Privilege]:
    needs: dict[Privilege, object] = {
        "privileged": task.privileged
        or set(task.security_opt) - {NO_NEW_PRIVILEGES}
        or task.container.has_power_over_host,
        "host-mounts": any(map(_reaches_the_host, task.volumes)),
        "host-network": task.network_mode == "host",
        "capabilities": task.cap_add or any(u.name in _PRIORITY_LIMITS for u in task.ulimits),
        "devices": task.host_devices
        or task.container.cdi_devices
        or any(request.driver or request.options for request in task.devices),
        "process": task.runtime == "process",
    }
    return [privilege for privilege, needed in needs.items() if needed]


def _reaches_the_host(volume: Volume) -> bool:
    """A name reaches any volume of the host, and a driver's options any path or server."""
    return bool(volume.type == "bind" or volume.name or volume.driver or volume.driver_opts)


class Token(Value, frozen=True):
    sha256: str
    name: str = ADMIN
    role: TokenRole = "admin"
    apps: tuple[str, ...] = ()  # empty: all
    created: float = 0.0
    expires: float | None = None

    def covers(self, app: str | None) -> bool:
        """What belongs to no app is the whole cluster's."""
        return not self.apps or app in self.apps

    def has_expired(self, now: float) -> bool:
        return self.expires is not None and now >= self.expires


ADMINISTRATOR = Token("")  # whoever has the schedulers' token, or the store itself


class Quota(Value, frozen=True):
    """None is no limit."""

    cpu: int | None = None
    memory: int | None = None
    instances: int | None = None


NO_QUOTA = Quota()


class Grant(Value, frozen=True):
    """Lists hold names or globs. None is no limit."""

    app: str  # or EVERY_APP
    pools: tuple[str, ...] | None = None
    hosts: tuple[str, ...] | None = None
    datastores: tuple[str, ...] | None = None
    privileges: tuple[Privilege, ...] = ()
    quota: Quota = NO_QUOTA
    networks: tuple[str, ...] = ()  # the shared ones that its limited tokens may join
    shared_domains: tuple[str, ...] = ()  # host names that it may route although another app does


_PATTERN = re.compile(r"[A-Za-z0-9_.*?!\[\]-]{1,128}")


def check_app_or_every(name: str) -> str:
    return name if name == EVERY_APP else check_name(name)


def check_pattern(text: str) -> str:
    if not _PATTERN.fullmatch(text):
        raise ValueError(f"{text!r} is not one name or glob; write it like web-1 or web-*")
    return text


def covers(patterns: Iterable[str] | None, name: str) -> bool:
    """None is no limit."""
    return patterns is None or any(fnmatchcase(name, pattern) for pattern in patterns)
