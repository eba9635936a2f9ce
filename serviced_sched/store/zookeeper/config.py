"""What protects the way to ZooKeeper, and what it means when that goes wrong.

Where a cluster's records live: the servers, and the znode above its folders.
"""

import re
import socket
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kazoo.hosts import collect_hosts

from serviced_sched.model.cluster import Role
from serviced_sched.model.errors import BadInput
from serviced_sched.security.tls import KeyPair, client_context, explain_tls_error, tls_error_behind
from serviced_sched.store.interface import STEP, StoreUnavailable


class StoreDenied(StoreUnavailable):
    """The settings or the credentials are at fault, so waiting alone will not help."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}; {fix}")
        self.problem, self.fix = problem, fix


class LockedOut(StoreDenied):
    """ZooKeeper refuses the password, or wants one. Every member of the ensemble will do so."""


@dataclass(frozen=True)
class Security:
    ca_file: Path | None = None  # turns TLS on
    key_pair: KeyPair | None = None
    # Of each kind, all are presented, and the first is the one that ACLs are to name.
    scheduler_passwords: tuple[str, ...] = field(default=(), repr=False)
    worker_passwords: tuple[str, ...] = field(default=(), repr=False)

    @property
    def user(self) -> Role | None:
        if self.scheduler_passwords:
            return "scheduler"
        return "worker" if self.worker_passwords else None

    @property
    def own_passwords(self) -> tuple[str, ...]:
        return self.scheduler_passwords or self.worker_passwords

    def locked_out(self, root: str) -> LockedOut:
        if not self.user:
            return LockedOut(
                f"ZooKeeper asks for a password to {root}, and none is set",
                "set zookeeper-worker-password-file and, on a scheduler, "
                "zookeeper-scheduler-password-file too",
            )
        return LockedOut(
            f"ZooKeeper does not accept the {self.user} password for {root}",
            f"copy zookeeper-{self.user}-password-file from a scheduler that works, and restart",
        )

    def secured(self, plain: socket.socket, host: str, port: int) -> socket.socket:
        """The files are read for each connection, so renewing them needs no restart."""
        if not self.ca_file:
            return plain
        try:
            context = client_context(self.ca_file, self.key_pair)
            return context.wrap_socket(plain, server_hostname=host.removesuffix("."))
        except BadInput as error:
            plain.close()
            raise StoreDenied(f"no TLS to ZooKeeper: {error}", "mend that file") from None
        except (ssl.SSLError, ConnectionError) as error:
            raise self.handshake_failure(error, host, port) from None

    def handshake_failure(self, error: OSError, host: str, port: int) -> StoreDenied:
        certificate = (
            "that it trusts the authority of zookeeper-cert-file"
            if self.key_pair
            else "whether it wants a client certificate: zookeeper-cert-file and zookeeper-key-file"
        )
        if not (refusal := tls_error_behind(error)):
            problem = "hung up during the TLS handshake"
            fix = f"check that this is its secureClientPort, and {certificate}"
        else:
            problem, fix = explain_tls_error(refusal, host, "zookeeper-ca-file")
            if "ALERT" in (refusal.reason or ""):
                fix = f"check {certificate}"
        return StoreDenied(f"ZooKeeper at {host}:{port} {problem}", fix)


NO_SECURITY = Security()


def wants_tls(host: str, port: int) -> StoreDenied:
    return StoreDenied(
        f"ZooKeeper at {host}:{port} speaks only TLS",
        "set zookeeper-ca-file to the certificate of the authority that vouches for it",
    )


# These keep an operation's real size within what size_of allows for it. An ACL of ours takes 113
# bytes, and an open one 27.
MAX_ROOT_LENGTH = 128
MAX_PROTECTED_ROOT_LENGTH = 64

_SERVER = re.compile(
    r"(?:(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|\[[\da-fA-F:.]+\])(?::(\d{1,5}))?", re.ASCII
)
_PATH = re.compile(f"(?:/{STEP})*/?")


class EnsembleAddress(NamedTuple):
    servers: tuple[str, ...]
    root: str  # includes any chroot, which can then be created like the rest; "" for the top
    security: Security = NO_SECURITY

    @classmethod
    def parse(cls, hosts: str, root: str, security: Security = NO_SECURITY) -> "EnsembleAddress":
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
