"""Tokens, which say who may do what, and grants, which say what each app may use."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Final, Literal

from serviced_sched.model.names import check_name
from serviced_sched.model.task import Task, Volume
from serviced_sched.model.value import Value

TokenRole = Literal["viewer", "operator", "admin"]
# Each of these privileges gives root access to a host.
Privilege = Literal[
    "privileged", "host-mounts", "host-network", "capabilities", "devices", "process"
]

ADMIN: Final = "admin"  # the name of the token that the schedulers are started with
EVERY_APP: Final = "*"  # this grant applies to every app that has no grant of its own
# The only security option that restricts a container.
NO_NEW_PRIVILEGES: Final = "no-new-privileges"
_PRIORITY_LIMITS = ("nice", "rtprio")  # these ulimits let a process starve its host of CPU
_PATTERN = re.compile(r"[A-Za-z0-9_.*?!\[\]-]{1,128}")


def privileges_of(task: Task) -> list[Privilege]:
    """Returns the privileges that an app must be granted to run this task."""
    needs: dict[Privilege, object] = {
        "privileged": task.privileged
        or set(task.security_opt) - {NO_NEW_PRIVILEGES}
        or task.container.has_power_over_host,
        "host-mounts": any(map(_can_reach_host_data, task.volumes)),
        "host-network": task.network_mode == "host",
        "capabilities": task.cap_add or any(u.name in _PRIORITY_LIMITS for u in task.ulimits),
        "devices": task.host_devices
        or task.container.cdi_devices
        or any(request.driver or request.options for request in task.devices),
        "process": task.runtime == "process",
    }
    return [privilege for privilege, needed in needs.items() if needed]


def _can_reach_host_data(volume: Volume) -> bool:
    """Returns whether the mount can reach data that is not the app's.

    A Docker volume name can refer to any volume on the host, and a driver's options can refer to
    any path or server.
    """
    return bool(volume.type == "bind" or volume.name or volume.driver or volume.driver_opts)


class Token(Value, frozen=True):
    """An API token. The store holds only the hash of its secret."""

    sha256: str
    name: str = ADMIN
    role: TokenRole = "admin"
    apps: tuple[str, ...] = ()  # empty means all apps
    created: float = 0.0
    expires: float | None = None

    def covers(self, app: str | None) -> bool:
        """Returns whether the token may act on the app. None stands for the whole cluster."""
        return not self.apps or app in self.apps

    @property
    def sees_values(self) -> bool:
        """Whether it may see the values that `hidden_values.py` lists."""
        return self.role != "viewer"

    def has_expired(self, now: float) -> bool:
        return self.expires is not None and now >= self.expires


ADMINISTRATOR = Token("")  # stands for anyone who has the schedulers' token or the store


class Quota(Value, frozen=True):
    """The most that an app may reserve. None means no limit."""

    cpu: int | None = None
    memory: int | None = None
    instances: int | None = None


NO_QUOTA = Quota()


class Grant(Value, frozen=True):
    """What one app may use. The lists hold names or globs, and None means no limit."""

    app: str  # or EVERY_APP
    pools: tuple[str, ...] | None = None
    hosts: tuple[str, ...] | None = None
    datastores: tuple[str, ...] | None = None
    privileges: tuple[Privilege, ...] = ()
    quota: Quota = NO_QUOTA
    networks: tuple[str, ...] = ()  # shared networks that tokens limited to this app may join
    shared_domains: tuple[str, ...] = ()  # host names that it may route although another app does


def check_app_or_every(name: str) -> str:
    return name if name == EVERY_APP else check_name(name)


def check_pattern(text: str) -> str:
    if not _PATTERN.fullmatch(text):
        raise ValueError(f"{text!r} is not one name or glob; write it like web-1 or web-*")
    return text


def covers(patterns: Iterable[str] | None, name: str) -> bool:
    """Returns whether the name matches any of the names or globs. None matches every name."""
    return patterns is None or any(fnmatchcase(name, pattern) for pattern in patterns)
