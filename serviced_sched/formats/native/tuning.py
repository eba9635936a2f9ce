"""The keys that tune a container: memory file systems, kernel settings and fixed names."""

import re
from ipaddress import ip_address
from typing import Annotated, ClassVar

from pydantic import AfterValidator, ValidationInfo, field_validator

from serviced_sched.formats.native.entry import Entry, one_or_more
from serviced_sched.formats.native.source import quoted
from serviced_sched.formats.native.values import absolute_path, scalar, typed, whole
from serviced_sched.model.errors import did_you_mean
from serviced_sched.model.task import Tmpfs, Ulimit

_HOST_GATEWAY = "host-gateway"  # Docker's word for the host's own address
_EXTRA_HOST = re.compile(r"([\w.-]+)[=:]\[?([^\]\s]+)\]?")
_UNLIMITED = -1
_RESOURCES = (
    "core cpu data fsize locks memlock msgqueue nice nofile nproc rss rtprio rttime "
    "sigpending stack"
)


def _tmpfs(text: str) -> Tmpfs:
    target, _, options = text.partition(":")
    return Tmpfs(absolute_path(target), options)


def _resource(text: str) -> str:
    if text not in (known := _RESOURCES.split()):
        hint = did_you_mean(text.lower(), known) or f"; they are {', '.join(known)}"
        raise ValueError(f"{quoted(text)} is not a ulimit{hint}")
    return text


def _extra_host(text: str) -> str:
    if found := _EXTRA_HOST.fullmatch(text.strip()):
        name, address = found.groups()
        try:
            return f"{name}:{address if address == _HOST_GATEWAY else ip_address(address)}"
        except ValueError:
            pass
    raise ValueError(
        f"{quoted(text)} is not a name with its address; write it like db=10.0.0.5, "
        f"or db={_HOST_GATEWAY}"
    )


class UlimitEntry(Entry):
    """One number stands for both. -1 is unlimited."""

    has_short_form: ClassVar[bool] = True

    soft: Annotated[int, whole(_UNLIMITED, 2**63 - 1)]
    hard: Annotated[int, whole(_UNLIMITED, 2**63 - 1)]

    @classmethod
    def long_form(cls, text: str) -> dict[str, object]:
        return {"soft": text, "hard": text}

    @field_validator("hard")
    @classmethod
    def _not_below_soft(cls, hard: int, info: ValidationInfo) -> int:
        soft = info.data.get("soft", 0)
        if hard != _UNLIMITED and not 0 <= soft <= hard:
            raise ValueError(f"{hard} is below the soft limit, {soft}; change one of them")
        return hard


def ulimits_of(entries: "Ulimits") -> tuple[Ulimit, ...]:
    return tuple(Ulimit(name, each.soft, each.hard) for name, each in sorted(entries.items()))


_TmpfsText = Annotated[Tmpfs, scalar(_tmpfs), typed("string")]
TmpfsMounts = Annotated[tuple[_TmpfsText, ...], one_or_more(_TmpfsText)]
ExtraHosts = Annotated[
    tuple[Annotated[str, scalar(_extra_host), typed("string")], ...],
    AfterValidator(lambda hosts: tuple(dict.fromkeys(hosts))),
]
Ulimits = dict[Annotated[str, scalar(_resource)], UlimitEntry]
