"""Finds an agent that answers, among several of one cluster, and notices when it freezes."""

import queue
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from serviced_sched.client.config import xdg_folder
from serviced_sched.model.errors import Unreachable

# An agent has this long to answer before the next one is asked too.
HEAD_START = 0.25
# After this long the addresses are in their order again, so that a host returns to its own agent.
_REMEMBER_FOR = 600.0
_WATCH_INTERVAL = 1.0
_FROZEN_AFTER = 3.0

# Returns whether the agent at a URL is ready, within a time limit. Raises if it does not answer.
Probe = Callable[[str, float], bool]


class Choice(NamedTuple):
    server: str | None
    is_ready: bool
    failures: dict[str, Unreachable]


def choose_server(servers: Sequence[str], probe: Probe, timeout: float) -> Choice:
    """Returns the first agent that says it is ready, or else one that answers at all.

    Each is asked once the one before it has failed or has had its head start. So a dead address
    costs little, and a slow one can still win.
    """
    answers: queue.SimpleQueue[tuple[str, bool | Exception]] = queue.SimpleQueue()

    def ask(server: str) -> None:
        try:
            answers.put((server, probe(server, timeout)))
        except Exception as error:
            answers.put((server, error))

    to_ask, waiting = list(servers), list(servers)
    unready: list[str] = []
    failures: dict[str, Unreachable] = {}
    while waiting:
        if to_ask:
            threading.Thread(target=ask, args=(to_ask.pop(0),), daemon=True).start()
        try:
            server, answer = answers.get(timeout=HEAD_START if to_ask else timeout + HEAD_START)
        except queue.Empty:
            if to_ask:
                continue
            break  # No timeout covers the lookup of a name.
        waiting.remove(server)
        if answer is True:
            return Choice(server, True, failures)
        if answer is False:
            unready.append(server)
        elif isinstance(answer, Unreachable):
            failures[server] = answer
        else:
            raise answer
    failures |= {each: Unreachable(f"no agent answers at {each} (timed out)") for each in waiting}
    return Choice(min(unready, key=servers.index, default=None), False, failures)


def combine_failures(servers: Sequence[str], failures: Mapping[str, Unreachable]) -> Unreachable:
    """Returns one error, which names each address and says what happened there."""
    if len(servers) == 1:
        return failures[servers[0]]
    texts = ((server, str(failures[server])) for server in servers)
    lines = (text if server in text else f"{server}: {text}" for server, text in texts)
    return Unreachable("\n".join([f"{len(servers)} agents were tried:", *lines]))


def last_good_server(servers: Sequence[str]) -> str:
    """Returns the address that a recent command failed over to, or else the first."""
    with suppress(OSError, ValueError, RuntimeError):
        path = _memory_file(servers)
        is_recent = abs(time.time() - path.stat().st_mtime) < _REMEMBER_FOR
        if is_recent and (server := path.read_text()) in servers:
            return server
    return servers[0]


def remember_good_server(servers: Sequence[str], server: str) -> None:
    with suppress(OSError, RuntimeError):  # It only saves time, so a read-only home does no harm.
        path = _memory_file(servers)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(server)


def _memory_file(servers: Sequence[str]) -> Path:
    return (
        xdg_folder("XDG_STATE_HOME") / f"server-{sha256(repr(servers).encode()).hexdigest()[:16]}"
    )


class Watchdog:
    """Breaks off the reads that wait for a frozen agent, if another agent is ready.

    A frozen agent's kernel keeps its connections open, and some reads, such as a followed log, may
    rightly be silent for ever. So no timeout can tell the two apart, and only a probe can.
    """

    def __init__(self, servers: Callable[[], Sequence[str]], probe: Probe) -> None:
        self._servers, self._probe = servers, probe
        self._lock = threading.Lock()
        self._requests: Counter[tuple[str, bool | None]] = Counter()  # by server and `is_read`
        self._streams: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        self._is_running = self._is_closed = False

    def close(self) -> None:
        self._is_closed = True

    def tracer(self, server: str) -> Callable[[str, dict[str, Any]], None]:
        """Returns an httpx trace function, which notes each new connection to the agent."""

        def trace(event: str, details: dict[str, Any]) -> None:
            if event.endswith((".connect_tcp.complete", ".start_tls.complete")):
                with self._lock:
                    self._streams[details["return_value"]] = server
                if self._is_closed:  # A probe that lost its race can outlive the client.
                    details["return_value"].close()

        return trace

    @contextmanager
    def watch(self, server: str, is_read: bool | None) -> Iterator[None]:
        """Counts a request while it is open. `is_read` is None for a probe, which is ignored."""
        with self._lock:
            self._requests[server, is_read] += 1
            if is_read and not self._is_running and len(self._servers()) > 1:
                self._is_running = True
                threading.Thread(target=self._run, daemon=True).start()
        try:
            yield
        finally:
            with self._lock:
                self._requests[server, is_read] -= 1

    def _run(self) -> None:
        while True:
            time.sleep(_WATCH_INTERVAL)
            with self._lock:
                busy = [server for server, is_read in +self._requests if is_read]
                if self._is_closed or not busy:
                    self._is_running = False
                    return
            for server in filter(self._is_frozen, busy):
                self._disconnect(server)

    def _is_frozen(self, server: str) -> bool:
        others = [each for each in self._servers() if each != server]
        return not self._choose([server]).server and self._choose(others).is_ready

    def _choose(self, servers: Collection[str]) -> Choice:
        return choose_server(list(servers), self._probe, _FROZEN_AFTER)

    def _disconnect(self, server: str) -> None:
        with self._lock:
            if self._requests[server, False]:
                return  # A write cannot be repeated, so it gets its whole timeout.
            for stream in [stream for stream, each in self._streams.items() if each == server]:
                with suppress(OSError):
                    # The method of a TLS socket would take its state away from the reading thread.
                    socket.socket.shutdown(stream.get_extra_info("socket"), socket.SHUT_RDWR)
