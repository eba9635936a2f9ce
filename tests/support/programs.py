"""Finds the programs that tests need, and free ports for them."""

import os
import secrets
import shutil
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / ".tools" / "bin"

# Below the ports that the kernel and Docker hand out, and those of Kubernetes' nodes.
_PORTS = range(20000, 30000)
_reservations = ExitStack()


def missing(program, how_to_get_it):
    """Skip the test, except in CI, where every program must be present."""
    message = f"{program} is missing: {how_to_get_it}"
    if os.environ.get("CI") == "true":
        pytest.fail(message, pytrace=False)
    pytest.skip(message)


def program(name):
    """Returns the path of a program that `make test-programs` fetches."""
    found = shutil.which(name, path=TOOLS) or shutil.which(name)
    return found or missing(name, "run `make test-programs`, which needs micromamba and apt-get")


def free_port():
    return free_ports(1)


def free_ports(count):
    """Returns the first of some consecutive ports that are free for TCP and UDP.

    No other test gets them while this process lives.
    """
    for _ in _PORTS:
        first = secrets.choice(_PORTS[: len(_PORTS) - count + 1])
        with suppress(OSError), ExitStack() as reserving:
            for port in range(first, first + count):
                # An abstract name has one holder at a time, and leaves nothing behind.
                name = reserving.enter_context(socket.socket(socket.AF_UNIX))
                name.bind(f"\0serviced-sched-test-port-{port}")
                for kind in socket.SOCK_STREAM, socket.SOCK_DGRAM:
                    with socket.socket(type=kind) as probe:
                        probe.bind(("", port))
            _reservations.push(reserving.pop_all())
            return first
    raise RuntimeError(f"no port is free in {_PORTS}")
