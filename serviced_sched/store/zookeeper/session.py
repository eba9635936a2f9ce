"""Stays connected to ZooKeeper, through outages, expired sessions and stuck clients."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from kazoo.protocol.states import KazooState

from serviced_sched.store.interface import StoreUnavailable
from serviced_sched.store.zookeeper.config import EnsembleAddress, StoreDenied
from serviced_sched.store.zookeeper.connection import Client, Connection, SessionId

log = logging.getLogger(__name__)

_MAX_CONNECT_WAIT = 8  # in session timeouts
_LOG_AGAIN_AFTER = 60.0
_ADVISE_AFTER = 20.0  # An election is over well before this.
_QUORUM_ADVICE = (
    ". Most of its voters must be up and reach each other; if they are gone for good, run "
    "`serviced-sched recover` on one scheduler"
)


class Session:
    """Gives out the current connection, and replaces the client when that is needed.

    It calls `on_change`, on one of kazoo's threads, when the connection comes or goes.
    """

    def __init__(
        self, address: EnsembleAddress, session_timeout: float, on_change: Callable[[], None]
    ) -> None:
        self._address = address
        self._session_timeout = session_timeout
        self._on_change = on_change
        self._state = threading.Condition()
        self._closed = threading.Event()
        self._connection: Connection | None = None
        self._disconnected_at = time.monotonic()
        self._session: SessionId | None = None
        self._connect_error: StoreDenied | None = None  # why the current client cannot connect
        self._logged_at: dict[str, float] = {}  # by the text of the denial
        self.has_ephemerals = False  # The store sets this when it creates one.
        with self._state:
            self._client = self._start_client()
        threading.Thread(target=self._replace_stuck_clients, name="zookeeper", daemon=True).start()
        threading.Thread(target=self._watch_for_lockout, name="zookeeper-acl", daemon=True).start()

    @property
    def is_connected(self) -> bool:
        return self._connection is not None

    def connection(self) -> Connection:
        connection = self._connection
        if self._closed.is_set():
            raise StoreUnavailable("the store is closed")
        if connection is None:
            if error := self._connect_error:
                raise StoreDenied(error.problem, error.fix)
            has_lasted = time.monotonic() - self._disconnected_at > _ADVISE_AFTER
            advice = _QUORUM_ADVICE if self._address.is_managed and has_lasted else ""
            raise StoreUnavailable(f"not connected to ZooKeeper at {self._address}{advice}")
        connection.check_open()
        return connection

    def set_servers(self, servers: tuple[str, ...]) -> None:
        with self._state:
            if servers != self._address.servers:
                self._address = self._address._replace(servers=servers)
                self._client.set_servers(self._address)

    def close(self) -> None:
        with self._state:
            if self._closed.is_set():
                return
            self._closed.set()
            self._forget_connection()
            self._state.notify()
        self._client.end_session()

    def _start_client(self) -> Client:
        client = Client(self._address, self._session_timeout, self._session, self._on_connect_error)
        client.kazoo.add_listener(partial(self._on_state, client))
        client.kazoo.start_async()
        return client

    def _on_state(self, client: Client, state: str) -> None:
        """Runs on the thread that reads replies, so it must make no request."""
        with self._state:
            if self._closed.is_set() or client is not self._client:
                return
            if state == KazooState.CONNECTED:
                self._log_connected(client.kazoo.client_id)
                self._session = client.kazoo.client_id
                self._connection = Connection(client, self._address, self._on_denied)
                self._connect_error, client.handler.has_had_session = None, True
            elif self._connection:
                log.warning("lost the connection to ZooKeeper at %s", self._address)
                self._forget_connection()
            else:
                return
            self._state.notify()
        self._on_change()

    def _on_connect_error(self, error: StoreDenied) -> None:
        with self._state:
            # A managed member hangs up while it has no quorum, and no setting can be at fault.
            if self._closed.is_set() or self._address.is_managed:
                return
            if not self._connection:
                self._connect_error = error
            self._log_denial(error)

    def _on_denied(self, denial: StoreDenied, locked_out: bool) -> None:
        """Ends a locked-out agent's session, so that it neither looks alive nor holds the lock."""
        with self._state:
            self._log_denial(denial)
            if self._closed.is_set() or not (locked_out and self.has_ephemerals):
                return
            self.has_ephemerals, self._session = False, None
            self._forget_connection()
            old_client, self._client = self._client, self._start_client()
            self._state.notify()
        old_client.end_session()

    def _log_denial(self, denial: StoreDenied) -> None:
        now = time.monotonic()
        self._logged_at = {
            text: at for text, at in self._logged_at.items() if now - at < _LOG_AGAIN_AFTER
        }
        if str(denial) not in self._logged_at:
            self._logged_at[str(denial)] = now
            log.error("%s", denial)

    def _log_connected(self, session: SessionId) -> None:
        if self._session is None:
            log.info("connected to ZooKeeper at %s", self._address)
        else:
            outcome = "the same" if session == self._session else "a new"
            log.info("reconnected to ZooKeeper at %s, with %s session", self._address, outcome)

    def _forget_connection(self) -> None:
        if self._connection:
            self._disconnected_at = time.monotonic()
        if self._connection:
            self._connection.is_open = False
            self._connection = None

    def _watch_for_lockout(self) -> None:
        """Checks the password regularly, or an idle agent would not learn that it was withdrawn.

        Newer servers send no events for znodes that a client may no longer read.
        """
        while not self._closed.wait(self._session_timeout):
            if self.has_ephemerals:
                with suppress(StoreUnavailable):
                    self.connection().check_password()

    def _replace_stuck_clients(self) -> None:
        """Replaces a client that stays disconnected.

        A server always refuses a client that has seen later commits than the server has, as after a
        wipe. A new client has seen nothing. It asks for the old session, which may still be alive,
        because sessions do not age while the ensemble is down.
        """
        wait = 1
        with self._state:
            while not self._closed.is_set():
                if self._connection:
                    wait = 1
                    self._state.wait()
                elif not self._state.wait_for(
                    lambda: self._connection or self._closed.is_set(),
                    wait * self._session_timeout,
                ):
                    # For an agent that has never connected, this is the only message.
                    if not self._connect_error:
                        log.warning("cannot reach ZooKeeper at %s; still trying", self._address)
                    self._connect_error = None
                    self._client.abandon()
                    self._client = self._start_client()
                    # Connecting may be merely slow, and must get the time to finish.
                    wait = min(2 * wait, _MAX_CONNECT_WAIT)
