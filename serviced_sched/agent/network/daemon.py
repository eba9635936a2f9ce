"""The network daemon: it keeps a host's tunnels, rules and DNS as the agent last described them.

It is a process of its own and outlives the agent, so that containers find each other, and a flushed
firewall is repaired, while the agent is down. It never talks to the store.
"""

import asyncio
import fcntl
import logging
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path

import msgspec
from dns.message import Message

from serviced_sched.agent.dns import transport
from serviced_sched.agent.network.container_dns import ContainerResolver
from serviced_sched.agent.network.import_installer import ImportInstaller
from serviced_sched.agent.network.protocol import (
    TIMEOUT,
    DaemonFolder,
    Request,
    Status,
    identity_of,
    receive,
    send,
)
from serviced_sched.agent.saved_state import replace_file
from serviced_sched.model.network import subnet_of
from serviced_sched.model.network_view import NetworkSettings
from serviced_sched.model.report import NetworkReport
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.network.dataplane import Dataplane
from serviced_sched.runtime.network.kernel_state import device_events, drain_events, firewall_events
from serviced_sched.runtime.network.probes import ProbeRecorder
from serviced_sched.runtime.network.routing import PortKey

log = logging.getLogger(__name__)

_MIN_REPAIR_INTERVAL = 0.3  # Docker makes a burst of changes for each container
# This catches what the kernel does not announce, such as a program that begins to listen on a port.
_FULL_CHECK_EVERY = 10.0
_RETRY_AFTER_FAULT = 2.0
_MAX_ROUTES = 100  # in a report
_LOG_BYTES = 1024**2


class Daemon:
    def __init__(self, folder: DaemonFolder) -> None:
        self._folder = folder
        self._settings = msgspec.json.decode(folder.settings.read_bytes(), type=NetworkSettings)
        self._dataplane = Dataplane(self._settings, folder.key)
        self._recorder = ProbeRecorder(self._settings)
        self._view = self._saved = folder.saved_view()
        self._resolver, self._number = ContainerResolver(self._view), 0
        self._imports = ImportInstaller()
        self._fault, self._answers_dns = "", False
        self._events = {
            firewall_events(): self._dataplane.recheck_firewall,
            device_events(): self._dataplane.recheck_devices,
        }
        self._repaired_at = self._checked_at = time.monotonic()

    def serve(self, listener: socket.socket) -> None:
        """Runs until it is told to exit, or its folder is deleted so a new daemon can take over."""
        own_socket = self._folder.socket.stat()
        self._imports.loop.start()
        self._apply()
        while self._folder.socket.exists() and self._folder.socket.stat()[:2] == own_socket[:2]:
            now, quiet_until = time.monotonic(), self._repaired_at + _MIN_REPAIR_INTERVAL
            watched = list(self._events) if now >= quiet_until else []
            wake_at = self._next_check() if watched else quiet_until
            ready, _, _ = select.select([listener, *watched], [], [], max(0, wake_at - now))
            if listener in ready and not self._handle(listener):
                return
            if watched:
                self._repair()

    def _handle(self, listener: socket.socket) -> bool:
        """Answers one request. Returns whether the daemon should keep running."""
        with suppress(OSError), listener.accept()[0] as connection:
            connection.settimeout(TIMEOUT)
            request = receive(connection, Request)
            if request.view:
                self._view, self._number = request.view, request.number
                self._apply()
            send(connection, self._probes() if request.action == "probes" else self._status())
            self._save()
            return request.action != "exit"
        return True

    def _next_check(self) -> float:
        regular = self._checked_at + (_RETRY_AFTER_FAULT if self._fault else _FULL_CHECK_EVERY)
        return min(regular, self._dataplane.next_retry or regular)

    def _repair(self) -> None:
        is_due = time.monotonic() >= self._next_check()
        rechecks = [
            recheck for events, recheck in self._events.items() if drain_events(events) or is_due
        ]
        for recheck in rechecks:
            recheck()
        if rechecks:
            self._apply()
            self._repaired_at = time.monotonic()
        if is_due:
            self._checked_at = time.monotonic()

    def _apply(self) -> None:
        # A command can fail because Docker changes something at the same moment.
        fault = (self._try_apply() and self._try_apply()) or self._range_conflict()
        # After the rules, so that no name resolves before it can be reached.
        if self._resolver.view is not self._view:
            self._resolver = ContainerResolver(self._view)
        if self._dataplane.enforced is self._view:
            self._imports.follow(self._view)
        if fault != self._fault:
            log.warning("%s", fault or "the network works again")
        self._fault = fault

    def _try_apply(self) -> str:
        """Returns what went wrong, if anything did."""
        try:
            self._listen_for_dns()  # first, since only one daemon on a machine can have this port
            self._dataplane.apply(self._view)
        except (RuntimeFailure, OSError) as error:
            return str(error)
        except Exception as error:  # the containers' DNS must survive a bug
            log.exception("could not apply the view")
            return f"the network daemon failed ({error!r}); see {self._folder.log}"
        return ""

    def _range_conflict(self) -> str:
        if not (route := self._dataplane.conflicting_route(self._view)):
            return ""
        return (
            f"the cluster's address range {self._view.range} overlaps this host's route to "
            f"{route}; choose another with `config set network-range RANGE`"
        )

    def _status(self) -> Status:
        dataplane = self._dataplane
        routes = sorted(dataplane.kernel.routes, key=lambda route: route.prefixlen)
        own_subnets = {subnet_of(each.real_address) for each in self._view.containers}
        report = NetworkReport(
            routes=tuple(map(str, routes[:_MAX_ROUTES])),
            taken_ports=_port_names(dataplane.taken_ports),
            foreign_subnets=tuple(sorted(dataplane.kernel.occupied_subnets - own_subnets)),
            reserved_ports=_port_names(self._settings.reserved_ports),
        )
        identity, mtu = identity_of(self._settings), dataplane.kernel.mtu(self._settings)
        has_rules = dataplane.enforced is self._view
        return Status(identity, self._number, has_rules, self._fault, mtu, report)

    def _probes(self) -> Status:
        try:
            return Status(arrivals=self._recorder.arrivals())
        except RuntimeFailure as error:
            return Status(fault=str(error))

    def _save(self) -> None:
        """Saves the view for the next daemon. A full disk must not stop the traffic."""
        if self._view is not self._saved and self._answers_dns:  # without DNS it has set nothing up
            try:
                replace_file(self._folder.view, msgspec.json.encode(self._view))
                self._saved = self._view
            except OSError as error:
                log.debug("cannot write %s: %s", self._folder.view, error.strerror)

    def _listen_for_dns(self) -> None:
        if self._answers_dns:
            return
        try:
            sockets = transport.bind("0.0.0.0", self._settings.dns_port)
        except OSError as error:
            raise RuntimeFailure(
                f"cannot answer the containers' DNS on port {self._settings.dns_port} "
                f"({os.strerror(error.errno or 0)}); a machine can have only one network daemon, "
                f"so if an earlier agent left one, end it with `{self._removal_command()}`"
            ) from error
        serving = transport.serve(sockets, self._admit, self._respond)
        threading.Thread(target=asyncio.run, args=[serving], name="dns", daemon=True).start()
        self._answers_dns = True

    def _removal_command(self) -> str:
        """Returns the command to remove another daemon in this data folder, as after a rename."""
        others = sorted(self._folder.path.parent.glob(f"*.network/{self._folder.view.name}"))
        names = (view.parent.stem for view in others if view != self._folder.view)
        return f"network remove --name {next(names, 'NAME')}"

    def _admit(self, client: str) -> str | None:
        container = self._resolver.clients.get(client)
        return container.group.app if container else None

    async def _respond(self, query: Message, client: str) -> Message | None:
        resolver, virtual = self._resolver, self._imports.names_for(client)
        match resolver.answer(query, client, virtual) if client in resolver.clients else None:
            case Message() as response:
                return response
            case "agent":
                return await transport.forward(query, [("127.0.0.1", resolver.view.agent_dns_port)])
            case "upstream":
                return await transport.forward(query, self._settings.dns_upstream)
        return None


def _port_names(ports: Iterable[PortKey]) -> tuple[str, ...]:
    return tuple(f"{port}/{protocol}" for port, protocol in sorted(ports))


def serve(folder: DaemonFolder) -> None:
    """Waits until no other daemon has this folder, and then runs the daemon."""
    with folder.lock.open("a") as lock, socket.socket(socket.AF_UNIX) as listener:
        fcntl.flock(lock, fcntl.LOCK_EX)
        daemon = Daemon(folder)
        folder.socket.unlink(missing_ok=True)
        with folder.socket_address() as address:
            listener.bind(address)
        folder.socket.chmod(0o666)  # a sidecar's agent is not root; the folder keeps others out
        listener.listen()
        daemon.serve(listener)


if __name__ == "__main__":
    daemon_folder = DaemonFolder(Path(sys.argv[1]))
    logging.basicConfig(
        level=logging.INFO,
        format="%(asctime)s %(levelname)s %(message)s",
        handlers=[RotatingFileHandler(daemon_folder.log, maxBytes=_LOG_BYTES, backupCount=1)],
    )
    serve(daemon_folder)
