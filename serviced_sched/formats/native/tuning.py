"""`extra_hosts` and `ulimits`, which both a container and a build take."""

import re
from ipaddress import ip_address
from typing import Annotated, ClassVar

from pydantic import AfterValidator, ValidationInfo, field_validator

from serviced_sched.formats.native.entry import Entry
from serviced_sched.formats.native.source import quote
from serviced_sched.formats.native.values import json_type, scalar, whole_number
from serviced_sched.model.errors import did_you_mean
from serviced_sched.model.task import Ulimit

_HOST_GATEWAY = "host-gateway"  # Docker's word for the host's own address
_EXTRA_HOST = re.compile(r"([\w.-]+)[=:]\[?([^\]\s]+)\]?")
_UNLIMITED = -1
_ULIMIT_NAMES = (
    "core cpu data fsize locks memlock msgqueue nice nofile nproc rss rtprio rttime "
    "sigpending stack"
)


def _parse_ulimit_name(text: str) -> str:
    if text not in (known := _ULIMIT_NAMES.split()):
        hint = did_you_mean(text.lower(), known) or f"; they are {', '.join(known)}"
        raise ValueError(f"{quote(text)} is not a ulimit{hint}")
    return text


def _parse_extra_host(text: str) -> str:
    if found := _EXTRA_HOST.fullmatch(text.strip()):
        name, address = found.groups()
        try:
            return f"{name}:{address if address == _HOST_GATEWAY else ip_address(address)}"
        except ValueError:
            pass
    raise ValueError(
        f"{quote(text)} is not a name with its address; write it like db=10.0.0.5, "
        f"or db={_HOST_GATEWAY}"
    )


class UlimitEntry(Entry):
    """A soft and a hard limit. A single number sets both, and -1 means unlimited."""

    has_short_form: ClassVar[bool] = True

    soft: Annotated[int, whole_number(_UNLIMITED, 2**63 - 1)]
    hard: Annotated[int, whole_number(_UNLIMITED, 2**63 - 1)]

    @classmethod
    def long_form(cls, text: str) -> dict[str, object]:
        return {"soft": text, "hard": text}

    @field_validator("hard")
    @classmethod
    def _check_hard_limit(cls, hard: int, info: ValidationInfo) -> int:
        soft = info.data.get("soft", 0)
        if hard != _UNLIMITED and not 0 <= soft <= hard:
            raise ValueError(f"{hard} is below the soft limit, {soft}; change one of them")
        return hard


def to_ulimits(entries: dict[str, UlimitEntry]) -> tuple[Ulimit, ...]:
    return tuple(Ulimit(name, each.soft, each.hard) for name, each in sorted(entries.items()))


ExtraHosts = Annotated[
    tuple[Annotated[str, scalar(_parse_extra_host), json_type("string")], ...],
    AfterValidator(lambda hosts: tuple(dict.fromkeys(hosts))),
]
Ulimits = dict[Annotated[str, scalar(_parse_ulimit_name)], UlimitEntry]
