"""An agent's certificates and passwords. Each file is tried at once, to fail early."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from serviced_sched.client.small_files import read_text
from serviced_sched.model.errors import BadInput
from serviced_sched.model.membership import Role
from serviced_sched.model.tls import KeyPair, client_context, server_context
from serviced_sched.store.zookeeper.security import Security

if TYPE_CHECKING:
    from serviced_sched.cli.launching.agent_settings import Sources

# Workers can read the hash of the schedulers' password, and it has no salt.
_LEAST_PASSWORD_LENGTH = 24


def api_pair_of(sources: "Sources") -> KeyPair | None:
    return _pair_of(sources, "tls")


def ca_file_of(sources: "Sources", name: str = "ca_file") -> Path | None:
    def checked(path: Path) -> Path:
        client_context(path)
        return path

    return sources.path(name, checked)


def security_of(sources: "Sources") -> Security:
    security = Security(
        ca_file_of(sources, "zookeeper_ca_file"),
        _pair_of(sources, "zookeeper"),
        _passwords_of(sources, "scheduler"),
        _passwords_of(sources, "worker"),
    )
    if security.key_pair and not security.ca_file:
        raise BadInput("zookeeper-cert-file is for TLS; set zookeeper-ca-file, which turns that on")
    if security.scheduler_passwords and not security.worker_passwords:
        raise BadInput(
            "a scheduler also needs the workers' password, to admit them; "
            "set zookeeper-worker-password-file"
        )
    if set(security.scheduler_passwords) & set(security.worker_passwords):
        raise BadInput(
            "the workers' password to ZooKeeper is also the schedulers'; "
            "make another with `openssl rand -hex 24`"
        )
    return security


def check_roles(security: Security, roles: tuple[Role, ...]) -> None:
    if security.user == "worker" and "scheduler" in roles:
        raise BadInput(
            "a scheduler cannot work with the workers' password alone; "
            "set zookeeper-scheduler-password-file, or run with --role worker"
        )


def _pair_of(sources: "Sources", prefix: str) -> KeyPair | None:
    certificate, key = (sources.path(f"{prefix}_{part}_file", Path) for part in ("cert", "key"))
    if not certificate and not key:
        return None
    if not certificate or not key:
        raise BadInput(f"{prefix}-cert-file and {prefix}-key-file go together; set both")
    server_context(pair := KeyPair(certificate, key))
    return pair


def _passwords_of(sources: "Sources", user: Role) -> tuple[str, ...]:
    name = f"zookeeper_{user}_password"
    if found := sources.path(f"{name}_file", lambda path: _passwords(read_text(path), str(path))):
        return found
    text = os.environ.get(variable := f"SERVICED_SCHED_{name.upper()}")
    return _passwords(text, variable) if text else ()


def _passwords(text: str, where: str) -> tuple[str, ...]:
    """One on each line, or with spaces between. No message quotes one."""
    found = tuple(text.split())
    if not found or not all(
        len(each) >= _LEAST_PASSWORD_LENGTH and each.isascii() and each.isprintable()
        for each in found
    ):
        raise BadInput(
            f"{where}: a password is a line of at least {_LEAST_PASSWORD_LENGTH} random letters "
            "and digits; make one with `openssl rand -hex 24`"
        )
    return found
