"""The folder in which a scheduler keeps its ZooKeeper member: its state, certificates and data."""

import fcntl
import os
import shutil
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import msgspec
from cryptography import x509

from serviced_sched.model.ensemble import Ensemble, ZooKeeperMember
from serviced_sched.model.errors import BadInput
from serviced_sched.model.identity import Authority, Trust
from serviced_sched.model.value import Value
from serviced_sched.security import certificates
from serviced_sched.security.certificates import Holder
from serviced_sched.security.identity_folder import IdentityFolder
from serviced_sched.security.keyring import Keyring
from serviced_sched.security.private_files import write_private, write_private_if_changed
from serviced_sched.security.tls import KeyPair
from serviced_sched.store.zookeeper.config import Security

# A new certificate needs a restart, because ZooKeeper 3.8.0 cannot reload its client port's.
CERTIFICATE_LIFE = 5 * 365 * 86400.0
_RENEW_WHEN_LEFT = CERTIFICATE_LIFE / 3

_FLOCK = struct.Struct("hhqqi4x")  # the kernel's: type, whence, start, length and process id

Ending = Literal["removed", "fenced"]
_ENDINGS: dict[Ending, str] = {
    "removed": "it was removed",
    "fenced": "the cluster was recovered without it, or removed it while it was away",
}


class LocalMember(Value, frozen=True):
    """All that a member needs to start while no other answers. Its other files follow from this."""

    id: int
    ensemble: Ensemble  # as the store last showed it; it always lists this member
    authority: Authority
    home: str = ""  # the folder of an Apache release
    unit: str = ""  # the systemd unit that runs it; without one, the agent does
    ending: Ending | None = None  # why it must never start again
    # It does if the agent listens elsewhere than at its advertised address, as behind NAT.
    listens_everywhere: bool = False

    @property
    def listen_address(self) -> str:
        """Empty for all addresses."""
        return "" if self.listens_everywhere else self.own.address

    @property
    def own(self) -> ZooKeeperMember:
        member = self.ensemble.find(self.id)
        assert member
        return member

    @property
    def others(self) -> list[ZooKeeperMember]:
        return [each for each in self.ensemble.members if each.id != self.id]

    @property
    def servers(self) -> tuple[str, ...]:
        """Its own comes first, so that the failure of another host seldom breaks a connection."""
        return tuple(dict.fromkeys(each.server for each in (self.own, *self.others)))

    @property
    def is_recovering(self) -> bool:
        """Whether `recover` has made it the only member, and it has not yet seen that stored."""
        return self.ensemble.generation > 0 and not self.ensemble.version

    @property
    def why_ended(self) -> str:
        assert self.ending
        return (
            f"{self.own.host} is no longer a scheduler of this cluster: {_ENDINGS[self.ending]}; "
            "run `serviced-sched leave` to clean it up, or `join` with a token from "
            f"`join-token --role scheduler --host {self.own.host}`"
        )


class Credentials:
    """A certificate with its key, and the trusted CAs."""

    def __init__(self, path: Path) -> None:
        self.pair_file, self.ca_file = path / "member.pem", path / "ca.pem"

    @property
    def security(self) -> Security:
        return Security(self.ca_file, KeyPair(self.pair_file, self.pair_file))

    def holder(self) -> Holder | None:
        """Returns None if the certificate is missing or damaged."""
        try:
            certificate = x509.load_pem_x509_certificate(self.pair_file.read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        return certificates.read_holder(certificate)

    def trust(self) -> Trust:
        if not (holder := self.holder()):
            return Trust()
        cas = x509.load_pem_x509_certificates(self.ca_file.read_bytes())
        return Trust(holder.issuer, tuple(certificates.key_id(ca.public_key()) for ca in cas))

    def renew(self, authority: Authority, keyring: Keyring, address: str) -> None:
        """Makes the files follow the authority. It replaces a certificate only when that is due."""
        write_private_if_changed(self.ca_file, authority.bundle.encode())
        holder, now, ca = self.holder(), time.time(), authority.signer
        if holder and holder.issuer == ca.id and is_valid(holder, now, _RENEW_WHEN_LEFT):
            return
        key = certificates.new_private_key()
        certificate = certificates.issue_zookeeper_certificate(
            ca, keyring, certificates.signing_request(key), [address], now, CERTIFICATE_LIFE
        )
        # The cross certificate lets a former member see that the cluster has gone on without it.
        write_private(self.pair_file, key + certificate + ca.cross_certificate)

    def copy_to(self, other: "Credentials") -> None:
        write_private_if_changed(other.ca_file, self.ca_file.read_bytes())
        write_private_if_changed(other.pair_file, self.pair_file.read_bytes())

    def is_same_as(self, other: "Credentials") -> bool:
        return (self.holder(), self.trust()) == (other.holder(), other.trust())


def is_valid(holder: Holder, now: float, for_seconds: float = 0.0) -> bool:
    return holder.issued - certificates.CLOCK_SKEW <= now < holder.expires - for_seconds


class MemberFolder:
    """`DATA_DIR/NAME.zookeeper`. Only the agent's user can enter it."""

    def __init__(self, identity: IdentityFolder) -> None:
        self.path = path = identity.path.absolute().with_suffix(".zookeeper")
        self.host = path.stem
        self.data = path / "data"
        self.log = path / "zookeeper.log.0"  # the newest of three
        self.output = path / "start.log"  # what the latest start has printed
        self.credentials = Credentials(path)  # The agent reads these for each connection.
        self.loaded = Credentials(path / "loaded")  # The JVM gets a copy when it starts.
        self.state = path / "member.json"
        self._run_lock = path / "run.lock"

    @property
    def exists(self) -> bool:
        return self.state.exists()

    def configuration(self, generation: int) -> Path:
        """ZooKeeper keeps its lists of voters here. `recover` leaves them all behind at once."""
        return self.path / f"configuration-{generation}"

    def data_files(self) -> list[Path]:
        return [*self.data.glob("version-2/log.*"), *self.data.glob("version-2/snapshot.*")]

    def set_data_aside(self) -> None:
        """Makes room for a new member. The data of the one before it is kept until the next."""
        if self.data.exists():
            shutil.rmtree(aside := self.path / "data-before-join", ignore_errors=True)
            self.data.rename(aside)
        for each in self.path.glob("configuration-*"):
            shutil.rmtree(each)

    def load(self) -> LocalMember:
        fix = "run `serviced-sched join` again, with a token from `join-token --host NAME`"
        try:
            local = msgspec.json.decode(self.state.read_bytes(), type=LocalMember)
        except PermissionError as error:
            cause, fix = error.strerror, "run as the agent's user"
        except OSError as error:
            cause = error.strerror
        except (msgspec.DecodeError, UnicodeDecodeError):
            cause = "it is damaged"
        else:
            if local.ensemble.find(local.id) and local.authority.signing in local.authority.ids:
                return local
            cause = "it is damaged"
        raise BadInput(f"{self.state}: cannot be read: {cause}; {fix}")

    def save(self, local: LocalMember) -> None:
        """Call it inside `editing`."""
        write_private_if_changed(self.state, msgspec.json.encode(local))

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Keeps the agent, a starting member and `recover` from changing the files at once."""
        try:
            with (self.path / "edit.lock").open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        except OSError as error:
            raise BadInput(f"data-dir: cannot use {self.path}: {error.strerror}") from error

    def take_run_lock(self) -> int | None:
        """Returns the descriptor that holds the lock, or None if another process has the lock."""
        descriptor = os.open(self._run_lock, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            os.close(descriptor)
            return None
        return descriptor

    def process_id(self) -> int | None:
        """Asks the kernel who has the run lock, so the id is never stale.

        The process that has the lock must not call this, since closing the file would release it.
        """
        try:
            with self._run_lock.open("rb") as lock:
                answer = fcntl.fcntl(lock, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
        except FileNotFoundError:
            return None
        kind, *_, process_id = _FLOCK.unpack(answer)
        return None if kind == fcntl.F_UNLCK else int(process_id)
