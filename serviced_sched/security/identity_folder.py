"""The folder in which a host that has joined a cluster keeps its keys and certificates."""

import fcntl
import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from serviced_sched.model.cluster import Role
from serviced_sched.model.errors import BadInput
from serviced_sched.model.identity import SCHEDULER_NAME
from serviced_sched.model.names import DEFAULT_POOL
from serviced_sched.model.value import Value
from serviced_sched.security.private_files import write_private, write_private_if_changed
from serviced_sched.security.tls import KeyPair, named_context

# Every command on a host reads this folder, so the slow import of cryptography is put off.
if TYPE_CHECKING:
    from serviced_sched.security.certificates import Holder


class Enrolment(Value, frozen=True):
    """What a host must know before it can reach its cluster. Its agent keeps this up to date."""

    role: Role
    schedulers: tuple[str, ...] = ()  # the URLs of their APIs
    callers: tuple[str, ...] = ()  # as in `Directory`
    manages_zookeeper: bool = False  # false for a worker, and with an external ensemble
    pool: str = DEFAULT_POOL
    # A scheduler puts these in its own identity.
    addresses: tuple[str, ...] = ()
    urls: tuple[str, ...] = ()
    is_removed: bool = False  # A scheduler remembers this, as it may not reach the store again.


class IdentityFolder:
    """`DATA_DIR/NAME.identity`. Only the agent's user can enter it.

    A key shares a file with its certificate, so that one rename replaces both.
    """

    def __init__(self, data_dir: Path, name: str) -> None:
        self.path = path = data_dir / f"{name}.identity"
        self.ca_file = path / "ca.pem"  # the trusted CAs of the hosts
        self.host_file = path / "host.pem"
        self.pending_key_file = path / "joining.pem"  # the new key, until a join has finished
        self._enrolment_file = path / "enrolment.json"
        # Only a scheduler has these.
        self.secret_key_file = path / "secret-key"
        self.token_file = path / "token"  # this host's own administrator's token

    @property
    def has_joined(self) -> bool:
        """`save_enrolment` comes last in a join, so an interrupted one does not count."""
        return self._enrolment_file.exists()

    @property
    def key_pair(self) -> KeyPair:
        return KeyPair(self.host_file, self.host_file)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keeps `bootstrap`, `join` and a running agent from writing at the same time."""
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.mkdir(mode=0o700, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise BadInput(f"data-dir: cannot use {self.path}: {error.strerror}") from None
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    def enrolment(self) -> Enrolment:
        try:
            return msgspec.json.decode(self._enrolment_file.read_bytes(), type=Enrolment)
        except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
            raise _unreadable(self._enrolment_file, error) from None

    def holder(self) -> "Holder":
        from cryptography import x509

        from serviced_sched.security.certificates import read_holder

        try:
            return read_holder(x509.load_pem_x509_certificate(self.host_file.read_bytes()))
        except (OSError, ValueError) as error:
            raise _unreadable(self.host_file, error) from None

    def cas(self) -> str:
        """Returns the certificates of the trusted CAs, in PEM."""
        from cryptography import x509

        from serviced_sched.security.certificates import to_pem

        try:
            bundle = self.ca_file.read_bytes()
            return "".join(map(to_pem, x509.load_pem_x509_certificates(bundle)))
        except (OSError, ValueError) as error:
            raise _unreadable(self.ca_file, error) from None

    def scheduler_context(self) -> ssl.SSLContext:
        """Returns a context for calling any scheduler as this host. Make one for each call."""
        return named_context(SCHEDULER_NAME, self.cas(), self.key_pair)

    def save_enrolment(self, enrolment: Enrolment) -> None:
        write_private_if_changed(self._enrolment_file, msgspec.json.encode(enrolment))

    def forget_identity(self) -> None:
        """Makes the host count as not joined. It keeps the secrets' key."""
        self.host_file.unlink(missing_ok=True)
        self._enrolment_file.unlink(missing_ok=True)

    def save_certificate(self, private_key: str, certificate: str) -> None:
        write_private(self.host_file, private_key + certificate)

    def save_cas(self, bundle: str) -> None:
        write_private_if_changed(self.ca_file, bundle.encode())


def _unreadable(path: Path, error: Exception) -> BadInput:
    if isinstance(error, PermissionError):
        return BadInput(f"{path}: cannot be read: {error.strerror}; run as the agent's user")
    cause = error.strerror if isinstance(error, OSError) else "it is damaged"
    return BadInput(
        f"{path}: cannot be read: {cause}; run `serviced-sched join` again, with a token from "
        "`join-token --host NAME`"
    )
