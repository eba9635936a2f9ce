"""kazoo's sockets, made here so that they can be hung up on and their failures told apart."""

import select
import ssl
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from kazoo.handlers.threading import SequentialThreadingHandler

from serviced_sched.model.tls import speaks_tls, tls_error_behind
from serviced_sched.store.zookeeper.security import Security, StoreDenied, wants_tls
from serviced_sched.store.zookeeper.wire import Wire

_FRUITLESS_CONNECTIONS = 3  # after which it is worth asking whether the port is for TLS


class Handler(SequentialThreadingHandler):  # type: ignore[misc]
    """Keeps hold of kazoo's socket: kazoo has no way to drop a connection but keep its session.

    kazoo's own TLS trusts the system's authorities besides the given one, and hides its errors.
    """

    def __init__(
        self, security: Security, connect_timeout: float, on_trouble: Callable[[StoreDenied], None]
    ) -> None:
        super().__init__()
        self._security, self._on_trouble = security, on_trouble
        self._connect_timeout = connect_timeout
        self._severed = False
        self._connections = 0
        self.has_had_session = False
        self.wire: Wire | None = None

    def create_connection(self, address: tuple[str, int], hostname: str, **_: Any) -> Wire:
        port = address[1]
        plain = super().create_connection(address=address, timeout=self._connect_timeout)
        try:
            created = self._security.secured(plain, hostname, port)
        except StoreDenied as denial:
            self._on_trouble(denial)
            raise ConnectionAbortedError from denial  # so that kazoo tries the next server
        self.wire = wire = Wire(created, partial(self._report_alert, hostname, port))
        self._connections += 1
        is_fruitless = self._connections == _FRUITLESS_CONNECTIONS and not self.has_had_session
        if self._severed:
            wire.hang_up()
        elif is_fruitless and not isinstance(created, ssl.SSLSocket):
            threading.Thread(target=self._suspect_tls, args=(hostname, port), daemon=True).start()
        return wire

    def select(self, readers: list[Any], writers: list[Any], _: Any, timeout: float) -> Any:
        """kazoo waits either to write to the wire, or to read from it and perhaps another."""
        wire, poller = self.wire, select.poll()
        assert wire
        if writers:
            poller.register(wire, select.POLLOUT)
            return [], writers if poller.poll(1000 * timeout) else [], []
        for reader in readers:
            poller.register(reader, select.POLLIN)
        deadline = time.monotonic() + timeout
        others: list[Any] = []
        while not (wire.pending() or others) and (left := deadline - time.monotonic()) > 0:
            fired = dict(poller.poll(1000 * left))
            others = [each for each in readers if each is not wire and each.fileno() in fired]
            if wire.fileno() in fired:
                wire.pull()
        return [wire] * wire.pending() + others, [], []

    def sever(self) -> None:
        """Hang up now, and on every later connection before a request is sent."""
        self._severed = True
        if self.wire:
            self.wire.hang_up()

    def _report_alert(self, host: str, port: int, error: ssl.SSLError) -> None:
        if tls_error_behind(error):
            self._on_trouble(self._security.handshake_failure(error, host, port))

    def _suspect_tls(self, host: str, port: int) -> None:
        if speaks_tls(host, port, self._connect_timeout):
            self._on_trouble(wants_tls(host, port))
