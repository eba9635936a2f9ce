"""What a container may take from its host: capabilities, device files and security options."""

import json
import re
from typing import Annotated

from pydantic import AfterValidator, PlainValidator, ValidationInfo

from serviced_sched.formats.bounds import read_file
from serviced_sched.formats.native.entry import context_of
from serviced_sched.formats.native.source import quoted
from serviced_sched.formats.native.values import absolute_path, as_text, scalar, typed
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
_SECURITY_OPTION = re.compile(
    rf"(?P<confining>{NO_NEW_PRIVILEGES}([:=]true)?)|{NO_NEW_PRIVILEGES}[:=]false"
    r"|seccomp[:=](unconfined|builtin)|(apparmor|label)[:=]\S+|systempaths[:=]unconfined"
    r"|writable-cgroups[:=](true|false)"
)
SECCOMP_FILE = re.compile(r"seccomp[:=](?!unconfined$|builtin$|\{)(.+)")
_SECCOMP_TEXT = re.compile(r"seccomp[:=](\{.*)", re.DOTALL)
_PERMISSIONS = re.compile("[rwm]{1,3}")


def _capability(text: str) -> str:
    name = text.strip().upper().removeprefix("CAP_")
    if name not in _CAPABILITIES:
        hint = did_you_mean(name, _CAPABILITIES) or "; write it like NET_ADMIN"
        raise ValueError(f"{quoted(text)} is not a Linux capability{hint}")
    return name


def _security_option(value: object, info: ValidationInfo) -> str:
    text = as_text(value).strip()
    if found := SECCOMP_FILE.fullmatch(text):
        return _seccomp(_read_profile(found[1], info))
    if found := _SECCOMP_TEXT.fullmatch(text):
        return _seccomp(found[1])
    if not (found := _SECURITY_OPTION.fullmatch(text)):
        raise ValueError(
            f"{quoted(text)} is not supported; give {NO_NEW_PRIVILEGES}, seccomp=FILE, "
            "seccomp=unconfined, apparmor=PROFILE, label=VALUE or systempaths=unconfined"
        )
    return NO_NEW_PRIVILEGES if found["confining"] else re.sub("[:=]", "=", found[0], count=1)


def _read_profile(name: str, info: ValidationInfo) -> bytes:
    context = context_of(info)
    if context.folder is None:
        raise ValueError("cannot name a file here; give the profile itself, as seccomp={...}")
    path = context.folder / name
    try:
        return bytes(read_file(path, context.allowance))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}; check the path") from None


def _seccomp(content: str | bytes) -> str:
    """Docker's API takes the profile itself in the option, so no host needs the file."""
    try:
        profile = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the seccomp profile is not valid JSON ({error}); fix it") from None
    # Docker runs a container with no filter at all if the profile is empty.
    if not (isinstance(profile, dict) and profile.get("defaultAction")):
        raise ValueError('the seccomp profile has no "defaultAction"; add one')
    return as_text(f"seccomp={json.dumps(profile, separators=(',', ':'), sort_keys=True)}")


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
SecurityOption = Annotated[str, PlainValidator(_security_option), typed("string")]
