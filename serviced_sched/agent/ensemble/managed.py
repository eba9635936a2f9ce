"""Creates, starts and stops the ZooKeeper member of this host."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from serviced_sched.agent.ensemble import server
from serviced_sched.agent.ensemble.folder import Credentials, LocalMember, MemberFolder
from serviced_sched.agent.ensemble.health import check_health
from serviced_sched.agent.ensemble.programs import chosen_home
from serviced_sched.agent.ensemble.server import check_ports
from serviced_sched.agent.ensemble.stored import read_stored
from serviced_sched.model.ensemble import MANAGED_ROOT, Ensemble, ZooKeeperAccess, ZooKeeperMember
from serviced_sched.model.errors import BadInput, Blocked, Unreachable
from serviced_sched.model.identity import CA, Authority, Trust
from serviced_sched.security.certificates import new_ca
from serviced_sched.security.identity_folder import IdentityFolder
from serviced_sched.security.keyring import Keyring
from serviced_sched.store.interface import Conflict, StoreUnavailable
from serviced_sched.store.zookeeper.config import EnsembleAddress
from serviced_sched.store.zookeeper.store import ZooKeeperStore

__all__ = ["ManagedZooKeeper", "check_ports"]

T = TypeVar("T")

PATIENCE = 120.0  # how long a command waits for ZooKeeper
_POLL_INTERVAL = 0.1
_SESSION_TIMEOUT = 10.0
_REACH_TIMEOUT = 20.0  # An only member may be restarting.
_STOP_TIMEOUT = 10.0
_RESPAWN_PAUSE = 3.0
_SHOWN_LOG_LINES = 3
# The agent's environment may hold secrets.
_INHERITED = ("PATH", "PYTHONPATH", "PYTHONHOME", "JAVA_TOOL_OPTIONS")


class ManagedZooKeeper:
    """The member runs in a process of its own, so it outlives the agent."""

    def __init__(self, identity: IdentityFolder, keyring: Keyring) -> None:
        self.folder, self.keyring = MemberFolder(identity), keyring
        self.path = self.folder.path
        self._child: subprocess.Popen[bytes] | None = None
        self._spawned_at = -_RESPAWN_PAUSE

    @property
    def exists(self) -> bool:
        return self.folder.exists

    @property
    def command(self) -> list[str]:
        """The command that runs the member in the foreground."""
        return [
            sys.executable,
            "-P",
            "-m",
            server.__name__,
            str(self.path.parent),
            self.folder.host,
        ]

    @property
    def ports(self) -> tuple[int, ...]:
        return self.folder.load().own.ports

    @property
    def is_running(self) -> bool:
        return self._child_runs() or self.folder.process_id() is not None

    def access(self) -> ZooKeeperAccess:
        local = self.folder.load()
        return ZooKeeperAccess(local.servers, authority=local.authority)

    def address(self) -> EnsembleAddress:
        """Says how to connect. It first renews the certificate, if that is due."""
        return EnsembleAddress(
            self.update().servers, MANAGED_ROOT, self.folder.credentials.security
        )

    def open_store(self, session_timeout: float = _SESSION_TIMEOUT) -> ZooKeeperStore:
        return _open_store(self.update().servers, self.folder.credentials, session_timeout)

    def update(self, **changes: Any) -> LocalMember:
        """Changes fields of the saved state, and makes the certificate follow it."""
        self.folder.load()  # Its errors say more than the lock's.
        with self.folder.editing():
            local = replace(self.folder.load(), **changes)
            self.save(local)
        return local

    def save(self, local: LocalMember) -> None:
        """Call it inside the folder's `editing`."""
        self.folder.save(local)
        self.folder.credentials.renew(local.authority, self.keyring, local.own.address)

    def set_unit(self, unit: str) -> None:
        self.update(unit=unit)

    def create(
        self, address: str, port: int, home: str = "", unit: str = "", previous: CA | None = None
    ) -> None:
        """Sets up the first member of a new ensemble, unless this host has a member.

        `previous` is the CA of a lost ensemble. Its members stop for good once they meet this one.
        """
        if self.exists:
            return
        if self.folder.data.exists():
            self.folder.load()  # This raises. A new cluster must not start on another's data.
        ca = new_ca("zookeeper", self.keyring, time.time(), previous)
        authority = Authority("zookeeper", (ca,), ca.id)
        trust = Trust(authority.signing, authority.ids)
        member = ZooKeeperMember(1, self.folder.host, address, port, trust=trust)
        ensemble = Ensemble((member,), last_id=1, voters=(1,))
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self.folder.editing():
            self.save(LocalMember(1, ensemble, authority, chosen_home(home), unit))

    def join(
        self, access: ZooKeeperAccess, address: str, port: int, home: str = "", unit: str = ""
    ) -> None:
        """Sets up a member of an existing ensemble, with a new id and no data.

        A member that this host had before is replaced, once it has handed over its vote.
        """
        assert access.authority
        _check_reachable(access.servers)
        joining = Credentials(self.path / "joining")
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        joining.renew(access.authority, self.keyring, address)
        with closing(_open_store(access.servers, joining, _SESSION_TIMEOUT)) as store:
            local = keep_trying(lambda: self._register(store, joining, address, port))
        earlier = [each.id for each in local.others if each.host == self.folder.host]
        if earlier and self.is_running:
            # The new member takes its place, so it cannot start first.
            self._wait_until_not_voting(earlier, local, joining)
        with self.folder.editing():
            # While this lock is held, a member that systemd starts again waits for the new files.
            self.stop()
            self.folder.set_data_aside()
            joining.copy_to(self.folder.credentials)
            self.save(replace(local, home=chosen_home(home), unit=unit))
        shutil.rmtree(joining.ca_file.parent)

    def leave(self) -> None:
        """Stops the member for good. Raises Blocked if the others still count on its vote."""
        local = self.update()
        if local.others and not local.ending and self.is_running:
            self._wait_until_not_voting([local.id], local, self.folder.credentials)
        self.update(ending=local.ending or "removed")
        self.stop()

    def ensure_running(self) -> None:
        """Starts the member, unless it runs or a unit is in charge of it. It does not wait."""
        if self.is_running or time.monotonic() - self._spawned_at < _RESPAWN_PAUSE:
            return
        local = self.folder.load()
        if local.unit or local.ending:
            return
        self._spawned_at = time.monotonic()
        self._child = subprocess.Popen(
            self.command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={name: os.environ[name] for name in _INHERITED if name in os.environ},
            start_new_session=True,
        )

    def wait_until_serving(self, timeout: float = PATIENCE) -> None:
        """Starts the member if need be. Raises Blocked if it exits, or takes too long."""
        local, began, deadline = self.folder.load(), time.time(), time.monotonic() + timeout
        self.ensure_running()
        while not check_health([local.own], self.folder.credentials).up:
            has_started = self._child or _modified(self.folder.output) >= began or local.ending
            if not self.is_running and (has_started or time.monotonic() > deadline):
                raise Blocked(self.why_not_running())
            if time.monotonic() > deadline:
                raise Blocked(
                    f"ZooKeeper runs, but has no quorum after {timeout:g} s; check that the "
                    f"schedulers reach each other on ports {local.own.port} to "
                    f"{local.own.ports[-1]}, and see {self.folder.log}"
                )
            time.sleep(_POLL_INTERVAL)

    def why_not_running(self) -> str:
        local, folder = self.folder.load(), self.folder
        if local.ending:
            return local.why_ended
        if printed := _last_lines(folder.output):
            return f"ZooKeeper does not run: {printed}"
        see = f"{folder.log} and `systemctl status {local.unit}`" if local.unit else folder.log
        is_logged = _modified(folder.log) >= _modified(folder.output)
        logged = _last_lines(folder.log) if is_logged else ""
        return f"ZooKeeper does not run; see {see}" + (f", which ends: {logged}" if logged else "")

    def stop(self) -> None:
        """Ends the member's process. A unit or an agent then starts it again."""
        if self._child_runs() and self.folder.process_id() is None:  # It has yet to take the lock.
            assert self._child
            self._child.kill()
            self._child.wait()
        if (process_id := self.folder.process_id()) == 0:  # It is in another PID namespace.
            raise Blocked("ZooKeeper runs in another container; run this command there")
        deadline = time.monotonic() + _STOP_TIMEOUT
        while process_id and self.folder.process_id() == process_id:
            is_late = time.monotonic() > deadline
            try:
                os.kill(process_id, signal.SIGKILL if is_late else signal.SIGTERM)
            except ProcessLookupError:
                break
            except PermissionError:
                raise BadInput("ZooKeeper runs as another user; run as the agent's user") from None
            time.sleep(_POLL_INTERVAL / 5)
        if self._child and self._child.pid == process_id:
            self._child.wait()
        self._child, self._spawned_at = None, -_RESPAWN_PAUSE

    def _child_runs(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def _register(
        self, store: ZooKeeperStore, credentials: Credentials, address: str, port: int
    ) -> LocalMember:
        stored = read_stored(store)
        if not (stored.ensemble and stored.authority):
            raise StoreUnavailable("the cluster's first scheduler has not finished starting")
        host, ports = self.folder.host, {port, port + 1, port + 2}
        for other in stored.ensemble.members:
            is_active = other.host != host and other.is_up
            if is_active and other.address == address and not ports.isdisjoint(other.ports):
                raise BadInput(
                    f"the ZooKeeper of {other.host} is at {other.server}; "
                    "give this host its own --advertise address, or another --zookeeper-port"
                )
        credentials.renew(stored.authority, self.keyring, address)
        new_id = stored.ensemble.last_id + 1
        member = ZooKeeperMember(new_id, host, address, port, trust=credentials.trust())
        ensemble = stored.ensemble.with_member(member)
        store.commit([stored.put(ensemble), stored.check_authority()])
        return LocalMember(new_id, ensemble, stored.authority)

    def _wait_until_not_voting(
        self, ids: list[int], local: LocalMember, credentials: Credentials
    ) -> None:
        def check() -> None:
            voters = check_health(local.ensemble.members, credentials).voters
            if not voters or not voters.lines.keys().isdisjoint(ids):
                raise StoreUnavailable("it still votes")

        try:
            keep_trying(check, PATIENCE / 2)
        except StoreUnavailable:
            raise Blocked(
                f"the ZooKeeper member of {self.folder.host} still has a vote, so it keeps "
                "running; check `status`, start the other schedulers, and repeat this"
            ) from None


def keep_trying(attempt: Callable[[], T], timeout: float = PATIENCE) -> T:
    """Repeats the attempt while ZooKeeper does not answer, or another write comes first."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(Unreachable, Conflict):
            return attempt()
        time.sleep(_POLL_INTERVAL)
    try:
        return attempt()
    except Conflict as conflict:
        raise StoreUnavailable(f"{conflict}; try again") from None


def _check_reachable(servers: tuple[str, ...]) -> None:
    """Tells a firewall from a missing quorum, since a member that has none still answers TCP."""
    deadline = time.monotonic() + _REACH_TIMEOUT
    for each in itertools.cycle(servers):
        host, _, port = each.rpartition(":")
        with suppress(OSError), socket.create_connection((host.strip("[]"), int(port)), 2):
            return
        if time.monotonic() > deadline:
            raise Blocked(
                f"cannot reach ZooKeeper at {', '.join(servers)}; open that TCP port and the next "
                "two between the schedulers, in both directions, and repeat this command"
            )
        time.sleep(_POLL_INTERVAL)


def _open_store(
    servers: tuple[str, ...], credentials: Credentials, session_timeout: float
) -> ZooKeeperStore:
    hosts = ",".join(servers)
    return ZooKeeperStore(
        hosts, MANAGED_ROOT, session_timeout, credentials.security, is_managed=True
    )


def _modified(path: Path) -> float:
    return path.stat().st_mtime if path.exists() else 0.0


def _last_lines(path: Path) -> str:
    """Leaves out the frames of Java's stack traces, which are indented."""
    text = path.read_text(errors="replace") if path.exists() else ""
    lines = [line for line in text.splitlines() if line and not line[0].isspace()]
    return " ".join(lines[-_SHOWN_LOG_LINES:])
