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

_log = logging.getLogger(__name__)

_MAX_PATIENCE = 8  # in session timeouts
_REPEAT_COMPLAINT_AFTER = 60.0


class Session:
    """Calls `on_change`, on one of kazoo's threads, when the connection comes or goes."""

    def __init__(
        self, address: EnsembleAddress, session_timeout: float, on_change: Callable[[], None]
    ) -> None:
        self._address = address
        self._session_timeout = session_timeout
        self._on_change = on_change
        self._state = threading.Condition()
        self._closed = threading.Event()
        self._connection: Connection | None = None
        self._session: SessionId | None = None
        self._obstacle: StoreDenied | None = None  # what the present client has met in connecting
        self._complaints: dict[str, float] = {}  # when each was last logged
        self.has_ephemerals = False  # for whoever makes one to set
        with self._state:
            self._client = self._start_client()
        threading.Thread(target=self._replace_stuck_clients, name="zookeeper", daemon=True).start()
        threading.Thread(target=self._notice_lockout, name="zookeeper-acl", daemon=True).start()

    @property
    def is_connected(self) -> bool:
        return self._connection is not None

    def connection(self) -> Connection:
        connection = self._connection
        if self._closed.is_set():
            raise StoreUnavailable("the store is closed")
        if connection is None:
            if obstacle := self._obstacle:
                raise StoreDenied(obstacle.problem, obstacle.fix)
            raise StoreUnavailable(f"not connected to ZooKeeper at {self._address}")
        connection.check_open()
        return connection

    def close(self) -> None:
        with self._state:
            if self._closed.is_set():
                return
            self._closed.set()
            self._forget_connection()
            self._state.notify()
        self._client.end_session()

    def _start_client(self) -> Client:
        client = Client(self._address, self._session_timeout, self._session, self._on_obstacle)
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
                self._obstacle, client.handler.has_had_session = None, True
            elif self._connection:
                _log.warning("lost the connection to ZooKeeper at %s", self._address)
                self._forget_connection()
            else:
                return
            self._state.notify()
        self._on_change()

    def _on_obstacle(self, obstacle: StoreDenied) -> None:
        with self._state:
            if self._closed.is_set():
                return
            if not self._connection:
                self._obstacle = obstacle
            self._complain(obstacle)

    def _on_denied(self, denial: StoreDenied, locked_out: bool) -> None:
        """An agent that can do nothing must not go on looking alive, or holding the lock."""
        with self._state:
            self._complain(denial)
            if self._closed.is_set() or not (locked_out and self.has_ephemerals):
                return
            self.has_ephemerals, self._session = False, None
            self._forget_connection()
            useless, self._client = self._client, self._start_client()
            self._state.notify()
        useless.end_session()

    def _complain(self, denial: StoreDenied) -> None:
        now = time.monotonic()
        self._complaints = {
            text: at for text, at in self._complaints.items() if now - at < _REPEAT_COMPLAINT_AFTER
        }
        if str(denial) not in self._complaints:
            self._complaints[str(denial)] = now
            _log.error("%s", denial)

    def _log_connected(self, session: SessionId) -> None:
        if self._session is None:
            _log.info("connected to ZooKeeper at %s", self._address)
        else:
            outcome = "the same" if session == self._session else "a new"
            _log.info("reconnected to ZooKeeper at %s, with %s session", self._address, outcome)

    def _forget_connection(self) -> None:
        if self._connection:
            self._connection.is_open = False
            self._connection = None

    def _notice_lockout(self) -> None:
        """Newer servers withhold the events of znodes that a client may no longer read.

        So an idle agent would never learn that its password has been withdrawn.
        """
        while not self._closed.wait(self._session_timeout):
            if self.has_ephemerals:
                with suppress(StoreUnavailable):
                    self.connection().check_admitted()

    def _replace_stuck_clients(self) -> None:
        """A server refuses for ever a client that has seen more than it has, as after a wipe.

        A new client has seen nothing. It asks for the old session, which may well be alive:
        sessions do not age while the ensemble is down.
        """
        patience = 1
        with self._state:
            while not self._closed.is_set():
                if self._connection:
                    patience = 1
                    self._state.wait()
                elif not self._state.wait_for(
                    lambda: self._connection or self._closed.is_set(),
                    patience * self._session_timeout,
                ):
                    # The only word on it, for an agent that has never got through.
                    if not self._obstacle:
                        _log.warning("cannot reach ZooKeeper at %s; still trying", self._address)
                    self._obstacle = None
                    self._client.abandon()
                    self._client = self._start_client()
                    # Connecting may be merely slow, and must get the time to finish.
                    patience = min(2 * patience, _MAX_PATIENCE)
