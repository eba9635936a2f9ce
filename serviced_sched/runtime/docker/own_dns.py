"""Knows which containers have DNS servers of their own.

Such a container asks the agent first, so that it finds services. The agent declines its other
questions, and Docker then asks the container's own servers. The agent knows it by its address.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from docker import APIClient

from serviced_sched.model.task import Task
from serviced_sched.runtime.docker.container import Document, has_own_dns

_LONGEST_WAIT = 2.0  # less than Docker waits for an answer


class OwnDns:
    def __init__(self) -> None:
        self._addresses: dict[str, set[str]] = defaultdict(set)  # by app
        self._starting = Counter[str]()  # by app
        self._changed = threading.Condition()

    def is_used_at(self, app: str, address: str) -> bool:
        """A container can ask before Docker has said which address it got, so this may wait."""
        with self._changed:
            self._changed.wait_for(lambda: not self._starting[app], _LONGEST_WAIT)
            return address in self._addresses.get(app, ())

    def record(self, app: str, container: Document) -> None:
        networks = container["NetworkSettings"]["Networks"] or {}
        addresses = {network["IPAddress"] for network in networks.values()} - {""}
        with self._changed:
            if has_own_dns(container):
                self._addresses[app] |= addresses
            elif app in self._addresses:  # it may have the address of one that has gone
                self._addresses[app] -= addresses

    @contextmanager
    def starting(self, api: APIClient, app: str, container: str, task: Task) -> Iterator[None]:
        if not (task.container.dns or self._addresses.get(app)):
            yield
            return
        with self._changed:
            self._starting[app] += 1
        try:
            yield
            self.record(app, api.inspect_container(container))
        finally:
            with self._changed:
                self._starting[app] -= 1
                self._changed.notify_all()
