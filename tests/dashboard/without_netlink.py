"""Runs a program that cannot detect network changes: python without_netlink.py PROGRAM [ARG...]

Chromium drops requests with ERR_NETWORK_CHANGED whenever an interface comes or goes, as when
another test starts a container, and no flag stops that. It learns of them from a netlink socket,
and if it is refused one, it assumes that the network is always up.
"""

import ctypes
import errno
import os
import socket
import sys

# From seccomp.h. libseccomp is on every Debian system, as apt needs it.
_ALLOW, _FAIL_WITH, _EQUALS = 0x7FFF0000, 0x00050000, 4


class _Comparison(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_uint),
        ("operator", ctypes.c_int),
        ("value", ctypes.c_uint64),
        ("unused", ctypes.c_uint64),
    )


def _refuse_netlink():
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    rules = ctypes.c_void_p(library.seccomp_init(_ALLOW))
    call = library.seccomp_syscall_resolve_name(b"socket")
    family = ctypes.byref(_Comparison(0, _EQUALS, socket.AF_NETLINK))
    failure = library.seccomp_rule_add_array(rules, _FAIL_WITH | errno.EACCES, call, 1, family)
    if failure := failure or library.seccomp_load(rules):
        raise OSError(-failure, os.strerror(-failure))


if __name__ == "__main__":
    _refuse_netlink()
    os.execv(sys.argv[1], sys.argv[1:])
