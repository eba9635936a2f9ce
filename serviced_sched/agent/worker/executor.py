"""Slow work on copies, done in the background so that one hung pull holds up nothing else.

Runs one health check.

A service's task as one copy runs it: with its identity and its devices.
"""

import logging
import platform
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, wait
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from string import punctuation
from typing import Generic, NamedTuple, TypeVar
from urllib.parse import quote

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.devices import Device, claimed_devices
from serviced_sched.model.host import MAX_INSTANCES_PER_HOST, Host
from serviced_sched.model.names import split_key
from serviced_sched.model.placeholders import HOST_ARCH, Facts, copy_facts, for_instance
from serviced_sched.model.task import HealthCheck, Task
from serviced_sched.runtime.interface import CopyRef, Runtime, RuntimeFailure

log = logging.getLogger(__name__)

Kind = TypeVar("Kind", bound=str)

# Each kind has its own share of the threads, so that no kind starves another.
_AT_ONCE = {"prepare": 16, "start": 4, "pause": 4, "resume": 4, "remove": 32, "probe": 16}
_AT_ONCE["discard"] = 8
_AT_ONCE["fence"] = MAX_INSTANCES_PER_HOST  # it has a deadline; threads are made only when needed
THREADS = sum(_AT_ONCE.values())
STARTS_AT_ONCE = _AT_ONCE["start"]


class Ended(NamedTuple, Generic[Kind]):
    ref: CopyRef
    kind: Kind
    error: str | None


class CopyExecutor(Generic[Kind]):
    """At most one for each copy."""

    def __init__(self, executor: Executor, on_end: Callable[[], None]) -> None:
        self._executor, self._on_end = executor, on_end
        self._running: dict[CopyRef, tuple[Kind, Future[None]]] = {}
        self._count: Counter[str] = Counter()
        self._held: dict[CopyRef, str] = {}

    def doing(self, ref: CopyRef) -> Kind | None:
        return self._running[ref][0] if ref in self._running else None

    def begin(self, ref: CopyRef, kind: Kind, work: Callable[[], None], alone: str = "") -> bool:
        """False if it has to wait. Chores that name the same `alone` run one after another."""
        if ref in self._running or self._count[kind] >= _AT_ONCE[kind]:
            return False
        if alone and alone in self._held.values():
            return False
        future = self._executor.submit(work)  # first, as it fails when no thread is to be had
        if alone:
            self._held[ref] = alone
        self._running[ref] = kind, future
        self._count[kind] += 1
        future.add_done_callback(lambda _: self._on_end())
        return True

    def ended(self) -> Iterator[Ended[Kind]]:
        for ref, (kind, future) in list(self._running.items()):
            if future.done():
                del self._running[ref]
                self._held.pop(ref, None)
                self._count[kind] -= 1
                error = future.exception()
                if error and not isinstance(error, RuntimeFailure):
                    log.error("%s of %s/%d failed", kind, ref.service, ref.slot, exc_info=error)
                yield Ended(ref, kind, None if error is None else str(error) or repr(error))

    def wait_for(self, *kinds: Kind) -> None:
        wait([future for kind, future in self._running.values() if kind in kinds])


def probe(
    runtime: Runtime, ref: CopyRef, check: HealthCheck, hide: Callable[[str], str] = str
) -> None:
    """Raises RuntimeFailure unless the copy is healthy. What the copy said goes through `hide`."""
    try:
        if check.http:
            address = runtime.address(ref, check.http.port)
            with closing(HTTPConnection(*address, timeout=check.timeout)) as connection:
                connection.request("GET", quote(check.http.path, safe=punctuation))
                status = connection.getresponse().status
            if status >= 400:
                raise RuntimeFailure(f"GET {check.http.path} gave {status}")
        elif check.tcp:
            socket.create_connection(runtime.address(ref, check.tcp), check.timeout).close()
        else:
            code, output = runtime.execute(ref, check.test, check.timeout)
            if code:
                raise RuntimeFailure(
                    f"exit code {code}" + (f": {hide(output)}" if output.strip() else "")
                )
    except (OSError, HTTPException) as error:
        port = check.http.port if check.http else check.tcp
        raise RuntimeFailure(f"port {port}: {hide(str(error))}") from None


def task_of(assignment: Assignment, task: Task, host: Host) -> Task:
    """Raises RuntimeFailure rather than run it without something that it asks for."""
    granted = _granted(assignment, task, host)
    task = for_instance(replace(task, granted=granted), assignment.index, facts_of(assignment))
    app, service = split_key(assignment.service)
    facts = {
        "APP": app,
        "SERVICE": service,
        "INDEX": str(assignment.index),
        "HOST": assignment.host,
    }
    if granted:
        facts["DEVICES"] = ",".join(device.id for device in granted)
    told = {f"SERVICED_SCHED_{name}": value for name, value in facts.items()}
    return replace(task, environment=task.environment | told)


def facts_of(assignment: Assignment) -> Facts:
    """The values of the placeholders that depend on where it runs."""
    return copy_facts(assignment.service, assignment.host, assignment.serial) | {
        HOST_ARCH: platform.machine()
    }


def _granted(assignment: Assignment, task: Task, host: Host) -> tuple[Device, ...]:
    claimed = claimed_devices(assignment.claims)
    granted = tuple(device for device in host.devices if device.id in claimed)
    if gone := sorted(claimed.keys() - {device.id for device in granted}):
        raise RuntimeFailure(
            f"{host.name} no longer lists device {', '.join(gone)}; "
            "restore it in the agent's `device` setting, or restart the service"
        )
    for request in task.devices:
        if (held := sum(device.kind == request.kind for device in granted)) < request.count:
            raise RuntimeFailure(
                f"it holds {held} {request.kind} of the {request.count} that it needs; "
                "restart the service"
            )
    return granted
