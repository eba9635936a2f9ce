"""Limits a helper's capabilities, and gives it what a container would where there is no Docker."""

import ctypes
import os
import signal
from collections.abc import Collection, Iterable
from pathlib import Path

from serviced_sched.runtime.helper.kernel import call
from serviced_sched.runtime.helper.wire import FOLDER

_NUMBERS = {
    "CHOWN": 0,
    "DAC_OVERRIDE": 1,
    "FOWNER": 3,
    "FSETID": 4,
    "SETPCAP": 8,
    "SYS_CHROOT": 18,
    "SYS_ADMIN": 21,
    "MKNOD": 27,
    "SETFCAP": 31,
}
_READING = ("DAC_OVERRIDE",)
_WRITING = (*_READING, "CHOWN", "FOWNER", "FSETID", "MKNOD", "SETFCAP")
# Linux shows `trusted.*` attributes only to a process that has SYS_ADMIN. No program gets these.
_HELPER_ONLY = ("SETPCAP", "SYS_CHROOT", "SYS_ADMIN")

_CAPABILITY_VERSION, _MAX_CAPABILITIES = 0x20080522, 64
_PR_SET_PDEATHSIG, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 1, 24, 38
_PR_CAP_AMBIENT, _AMBIENT_RAISE = 47, 2
_NEW_MOUNTS, _NEW_IPC, _NEW_USERS = 0x20000, 0x8000000, 0x10000000
_NEW_PIDS, _NEW_NETWORK = 0x20000000, 0x40000000
_READ_ONLY, _NO_SUID, _NO_DEVICES, _NO_EXEC = 1, 2, 4, 8
_REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 0x20, 0x1000, 0x4000, 0x40000
_NEW_ROOT = "/sys"  # It exists on every host, and a helper needs nothing that is in it.


def program_capabilities(writable: bool) -> tuple[str, ...]:
    return _WRITING if writable else _READING


def helper_capabilities(writable: bool) -> tuple[str, ...]:
    return (*program_capabilities(writable), *_HELPER_ONLY)


def keep_only(names: Collection[str]) -> None:
    """Leaves only these capabilities to this process, and to the programs that it starts."""
    numbers = {_NUMBERS[name] for name in names}
    for number in set(range(_MAX_CAPABILITIES)) - numbers:
        try:
            call("prctl", _PR_CAPBSET_DROP, number, 0, 0, 0)
        except PermissionError:
            raise
        except OSError:
            continue  # This kernel has fewer capabilities.
    mask = sum(1 << number for number in numbers)
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0)
    call("capset", header, (ctypes.c_uint32 * 6)(mask, mask, mask))
    if os.geteuid():  # Any user but root would lose them on starting a program.
        for number in numbers:
            call("prctl", _PR_CAP_AMBIENT, _AMBIENT_RAISE, number, 0, 0)


def confine(folder: str, files: Iterable[str], writable: bool) -> None:
    """Returns in a child that has no network, and sees only the folder and, read-only, the files.

    That child is the first process of its namespace, so the kernel ends all others with it.
    """
    _enter_namespaces()
    if child := os.fork():
        signal.signal(signal.SIGTERM, lambda *_: os.kill(child, signal.SIGKILL))
        os._exit(1 if os.waitpid(child, 0)[1] else 0)
    call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    _mount("none", "/", "", _RECURSIVE | _PRIVATE)
    _mount("tmpfs", _NEW_ROOT, "tmpfs", _NO_SUID | _NO_DEVICES, "mode=755")
    for file in files:
        _bind(file, file, _READ_ONLY)
    _bind(folder, FOLDER, _NO_EXEC if writable else _NO_EXEC | _READ_ONLY)
    # The C library changes a file's mode through /proc/self/fd.
    Path(_NEW_ROOT, "proc").mkdir()
    _mount("proc", f"{_NEW_ROOT}/proc", "proc", _READ_ONLY | _NO_SUID | _NO_DEVICES, "subset=pid")
    _mount("none", _NEW_ROOT, "", _REMOUNT | _BIND | _READ_ONLY | _NO_SUID | _NO_DEVICES)
    os.chroot(_NEW_ROOT)
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    keep_only(helper_capabilities(writable))


def _enter_namespaces() -> None:
    user, group = os.geteuid(), os.getegid()
    call("unshare", _NEW_MOUNTS | _NEW_IPC | _NEW_PIDS | _NEW_NETWORK | (_NEW_USERS if user else 0))
    if user:
        Path("/proc/self/setgroups").write_bytes(b"deny")
        Path("/proc/self/uid_map").write_bytes(b"%d %d 1" % (user, user))
        Path("/proc/self/gid_map").write_bytes(b"%d %d 1" % (group, group))


def _bind(source: str, target: str, flags: int) -> None:
    point = Path(_NEW_ROOT + target)
    point.parent.mkdir(parents=True, exist_ok=True)
    if Path(source).is_dir():
        point.mkdir()
    else:
        point.touch()
    _mount(source, str(point), "", _BIND | _RECURSIVE)
    inherited = os.statvfs(point).f_flag & (_READ_ONLY | _NO_EXEC)
    _mount("none", str(point), "", _REMOUNT | _BIND | _NO_SUID | _NO_DEVICES | inherited | flags)


def _mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    call("mount", os.fsencode(source), os.fsencode(target), kind.encode(), flags, options.encode())
