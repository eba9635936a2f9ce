"""What protects the way to ZooKeeper, and what it means when that goes wrong."""

import socket
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from serviced_sched.model.errors import BadInput
from serviced_sched.model.membership import Role
from serviced_sched.model.tls import KeyPair, client_context, explain, tls_error_behind
from serviced_sched.store.interface import StoreUnavailable


class StoreDenied(StoreUnavailable):
    """The settings or the credentials are at fault, so waiting alone will not help."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}; {fix}")
        self.problem, self.fix = problem, fix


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

    def locked_out(self, root: str) -> StoreDenied:
        if not self.user:
            return StoreDenied(
                f"ZooKeeper asks for a password to {root}, and none is set",
                "set zookeeper-worker-password-file and, on a scheduler, "
                "zookeeper-scheduler-password-file too",
            )
        return StoreDenied(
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
            problem, fix = explain(refusal, host, "zookeeper-ca-file")
            if "ALERT" in (refusal.reason or ""):
                fix = f"check {certificate}"
        return StoreDenied(f"ZooKeeper at {host}:{port} {problem}", fix)


NO_SECURITY = Security()


def wants_tls(host: str, port: int) -> StoreDenied:
    return StoreDenied(
        f"ZooKeeper at {host}:{port} speaks only TLS",
        "set zookeeper-ca-file to the certificate of the authority that vouches for it",
    )
