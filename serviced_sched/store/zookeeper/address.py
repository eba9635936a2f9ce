"""Where a cluster's records live: the servers, and the znode above its folders."""

import re
from typing import NamedTuple

from kazoo.hosts import collect_hosts

from serviced_sched.model.errors import BadInput
from serviced_sched.store.validation import STEP
from serviced_sched.store.zookeeper.security import NO_SECURITY, Security

# These keep an operation's real size within what size_of allows for it. An ACL of ours takes 113
# bytes, and an open one 27.
MAX_ROOT_LENGTH = 128
MAX_PROTECTED_ROOT_LENGTH = 64

_SERVER = re.compile(
    r"(?:(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|\[[\da-fA-F:.]+\])(?::(\d{1,5}))?", re.ASCII
)
_PATH = re.compile(f"(?:/{STEP})*/?")


class Address(NamedTuple):
    servers: tuple[str, ...]
    root: str  # includes any chroot, which can then be created like the rest; "" for the top
    security: Security = NO_SECURITY

    @classmethod
    def parse(cls, hosts: str, root: str, security: Security = NO_SECURITY) -> "Address":
        """`hosts` is ZooKeeper's connection string: "zk1:2181,zk2:2181", then any "/chroot"."""
        listed, slash, chroot = hosts.strip().partition("/")
        servers = tuple(_checked_server(server.strip()) for server in listed.split(","))
        full_root = (_checked_path(slash + chroot) if slash else "") + _checked_path(root)
        limit = MAX_PROTECTED_ROOT_LENGTH if security.user else MAX_ROOT_LENGTH
        if len(full_root) > limit:
            case = " with passwords" if security.user else ""
            raise BadInput(f"the root {full_root} is too long; use up to {limit} bytes{case}")
        if security.user and not full_root:
            raise BadInput("passwords would lock all others out of /; choose a root below it")
        if f"{full_root}/".startswith("/zookeeper/"):
            raise BadInput("ZooKeeper keeps /zookeeper for itself; choose another root")
        return cls(servers, full_root, security)

    def path(self, key_or_folder: str) -> str:
        return f"{self.root}/{key_or_folder}"

    @property
    def parents(self) -> list[str]:
        """The znodes between the top and the root, outermost first."""
        return [self.root[:at] for at, letter in enumerate(self.root) if at and letter == "/"]

    def key_or_folder(self, path: str) -> str:
        return path[len(self.root) + 1 :]

    def __str__(self) -> str:
        return ",".join(self.servers)


def _checked_server(server: str) -> str:
    match = _SERVER.fullmatch(server)
    if not match or (match[1] and not 0 < int(match[1]) < 65536) or not _kazoo_accepts(server):
        raise BadInput(f"{server!r} is not a ZooKeeper server; use a list like zk1:2181,zk2:2181")
    return server


def _kazoo_accepts(server: str) -> bool:
    try:
        collect_hosts(server)
    except ValueError:  # brackets around what is no IPv6 address
        return False
    return True


def _checked_path(path: str) -> str:
    if not path or not _PATH.fullmatch(path):
        raise BadInput(f"{path!r} is not a ZooKeeper path; use one like /serviced-sched")
    return path.removesuffix("/")
