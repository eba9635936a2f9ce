"""Ports of other services that a container reaches on its own localhost, as in serviced."""

import re
from typing import Literal

from serviced_sched.model.value import Value

MAX_IMPORTS = 1000  # for one service

# A number, or a text whose placeholders give one for each index, like `@{index+2181}`.
IndexedPort = int | str


class Import(Value, frozen=True):
    """One port that a service imports from another service.

    Placeholders in it refer to the index of an instance of `service`. Imports with the same `port`,
    `protocol` and `each` are balanced over all their services.
    """

    service: str  # the exporter: a name within the app
    port: IndexedPort  # on the importer's localhost
    target: IndexedPort  # the port on which the exporter listens
    protocol: Literal["tcp", "udp"] = "tcp"
    address: str = ""  # a second address for the importer to use, as NAME:PORT
    each: bool = False  # every instance has a `port` and an `address` of its own
    instance: int | None = None  # only this instance of the exporter is used
    for_instance: int | None = None  # only this instance of the importer has the import


class Importer(Value, frozen=True):
    """What one container imports."""

    app: str
    imports: tuple[Import, ...]
    own_ports: tuple[int, ...] = ()
    keeps_ipv6: bool = False  # its own sysctls decide whether it has ::1


def is_shell_name(variable: str) -> bool:
    """Returns whether the text is a valid name for a shell variable.

    An importer is started by a shell, and some shells drop variables with other names.
    """
    return re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable) is not None
