"""What a container may take from its host: capabilities, device files and security options."""

import re
from typing import Annotated

from pydantic import AfterValidator

from serviced_sched.formats.native.source import quoted
from serviced_sched.formats.native.values import absolute_path, scalar, typed
from serviced_sched.model.access import NO_NEW_PRIVILEGES
from serviced_sched.model.errors import did_you_mean
from serviced_sched.model.task import HostDevice

_CAPABILITY_NAMES = (
    "ALL AUDIT_CONTROL AUDIT_READ AUDIT_WRITE BLOCK_SUSPEND BPF CHECKPOINT_RESTORE CHOWN "
    "DAC_OVERRIDE DAC_READ_SEARCH FOWNER FSETID IPC_LOCK IPC_OWNER KILL LEASE LINUX_IMMUTABLE "
    "MAC_ADMIN MAC_OVERRIDE MKNOD NET_ADMIN NET_BIND_SERVICE NET_BROADCAST NET_RAW PERFMON SETFCAP "
    "SETGID SETPCAP SETUID SYSLOG SYS_ADMIN SYS_BOOT SYS_CHROOT SYS_MODULE SYS_NICE SYS_PACCT "
    "SYS_PTRACE SYS_RAWIO SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG WAKE_ALARM"
)
_CAPABILITIES = _CAPABILITY_NAMES.split()
SECURITY_OPTION = re.compile(
    rf"(?P<confining>{NO_NEW_PRIVILEGES}([:=]true)?)|seccomp[:=]unconfined|(apparmor|label)[:=]\S+"
)
_PERMISSIONS = re.compile("[rwm]{1,3}")


def _capability(text: str) -> str:
    name = text.strip().upper().removeprefix("CAP_")
    if name not in _CAPABILITIES:
        hint = did_you_mean(name, _CAPABILITIES) or "; write it like NET_ADMIN"
        raise ValueError(f"{quoted(text)} is not a Linux capability{hint}")
    return name


def _security_option(text: str) -> str:
    if not (found := SECURITY_OPTION.fullmatch(text.strip())):
        raise ValueError(
            f"{quoted(text)} is not supported; give {NO_NEW_PRIVILEGES}, seccomp=unconfined, "
            "apparmor=PROFILE or label=VALUE"
        )
    return NO_NEW_PRIVILEGES if found["confining"] else re.sub("[:=]", "=", found[0], count=1)


def _host_device(text: str) -> HostDevice:
    source, *rest = text.split(":")
    permissions = rest.pop() if rest and _PERMISSIONS.fullmatch(rest[-1]) else "rwm"
    if rest[1:] or not all(path.startswith("/") for path in (source, *rest)):
        raise ValueError(
            f"{quoted(text)} is not a device; write SOURCE[:TARGET[:PERMISSIONS]], "
            "like /dev/ttyUSB0 or /dev/sda:/dev/xvda:r"
        )
    target = rest[0] if rest else source
    ordered = "".join(letter for letter in "rwm" if letter in permissions)
    return HostDevice(absolute_path(source), absolute_path(target), ordered)


Capabilities = Annotated[
    tuple[Annotated[str, scalar(_capability), typed("string")], ...],
    AfterValidator(lambda names: tuple(dict.fromkeys(names))),
]
DeviceFile = Annotated[HostDevice, scalar(_host_device), typed("string")]
SecurityOption = Annotated[str, scalar(_security_option), typed("string")]
