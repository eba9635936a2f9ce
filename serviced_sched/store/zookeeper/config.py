"""Says where a cluster's ZooKeeper is, and how to connect securely. It also explains failures."""

import re
import socket
import ssl
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from serviced_sched.model.cluster import Role
from serviced_sched.model.errors import BadInput
from serviced_sched.security.tls import KeyPair, client_context, explain_tls_error, tls_error_behind
from serviced_sched.store.interface import STEP, StoreUnavailable

# These keep an operation's real size within what `size_of` allows for it. An ACL with passwords
# takes 113 bytes, and an open one takes 27.
MAX_ROOT_LENGTH = 128
MAX_PROTECTED_ROOT_LENGTH = 64

_DEFAULT_PORT = 2181
_SERVER = re.compile(
    r"(?:(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?|\[[\da-fA-F:.]+\])(?::(\d{1,5}))?", re.ASCII
)
_PATH = re.compile(f"(?:/{STEP})*/?")


class StoreDenied(StoreUnavailable):
    """The settings or the credentials are wrong, so waiting alone will not help."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}; {fix}")
        self.problem, self.fix = problem, fix


class LockedOut(StoreDenied):
    """ZooKeeper refuses the password, or wants one. Every member of the ensemble will do so."""


@dataclass(frozen=True)
class Security:
    """The TLS files and the passwords for connecting to ZooKeeper."""

    ca_file: Path | None = None  # turns TLS on
    key_pair: KeyPair | None = None
    # A client presents all the passwords of its role. The ACLs name the first of each role.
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

    def wrap_socket(self, plain: socket.socket, host: str, port: int) -> socket.socket:
        """Starts TLS, if it is on. It reads the files each time, so a renewal needs no restart."""
        if not self.ca_file:
            return plain
        try:
            context = client_context(self.ca_file, self.key_pair)
            return context.wrap_socket(plain, server_hostname=host.removesuffix("."))
        except BadInput as error:
            plain.close()
            raise StoreDenied(f"no TLS to ZooKeeper: {error}", "fix that file") from None
        except (ssl.SSLError, ConnectionError) as error:
            raise self.handshake_failure(error, host, port) from None

    def handshake_failure(self, error: OSError, host: str, port: int) -> StoreDenied:
        certificate = (
            "that it trusts the CA of zookeeper-cert-file"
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


def tls_required(host: str, port: int) -> StoreDenied:
    return StoreDenied(
        f"ZooKeeper at {host}:{port} speaks only TLS",
        "set zookeeper-ca-file to the certificate of the CA that signed its certificate",
    )


class EnsembleAddress(NamedTuple):
    """The servers, and the znode that holds the cluster's folders."""

    servers: tuple[str, ...]
    # This includes any chroot, so that is created like any other parent. It is "" for the top.
    root: str
    security: Security = NO_SECURITY
    is_managed: bool = False  # A client then tries the servers in order, since its own is first.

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


def split_server(server: str) -> tuple[str, int]:
    """Returns the host and the port, as kazoo reads them. Raises ValueError if it is malformed."""
    parts = urlsplit(f"//{server}")
    return parts.hostname or "", parts.port or _DEFAULT_PORT


def _checked_server(server: str) -> str:
    match = _SERVER.fullmatch(server)
    if match and (not match[1] or 0 < int(match[1]) < 65536):
        with suppress(ValueError):  # The text in brackets is not an IPv6 address.
            split_server(server)
            return server
    raise BadInput(f"{server!r} is not a ZooKeeper server; use a list like zk1:2181,zk2:2181")


def _checked_path(path: str) -> str:
    if not path or not _PATH.fullmatch(path):
        raise BadInput(f"{path!r} is not a ZooKeeper path; use one like /serviced-sched")
    return path.removesuffix("/")
