"""Tracks the containers' addresses on local bridges, so that DNS knows who sent a query."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from docker import APIClient

from serviced_sched.runtime.docker.container import Document, dns_client_of
from serviced_sched.runtime.interface import DnsClient

_LONGEST_WAIT = 2.0  # less than Docker waits for a DNS answer


class DnsClients:
    """Keeps one address for each container, since it sends queries only on its first network."""

    def __init__(self) -> None:
        self._clients: dict[tuple[str, str], tuple[str, DnsClient]] = {}  # by network and address
        self._keys: dict[str, tuple[str, str]] = {}  # by container id
        self._starting = Counter[str]()  # by network
        self._changed = threading.Condition()

    def find(self, network: str, address: str) -> DnsClient | None:
        """Returns the container at this address, if there is one.

        It may wait, because a container can send a query before Docker has reported its address.
        """
        key = network, address
        with self._changed:
            self._changed.wait_for(
                lambda: key in self._clients or not self._starting[network], _LONGEST_WAIT
            )
            return self._clients[key][1] if key in self._clients else None

    def record(self, app: str, container: Document) -> None:
        network = container["HostConfig"].get("NetworkMode", "")
        endpoint = (container["NetworkSettings"]["Networks"] or {}).get(network)
        with self._changed:
            self.forget(container["Id"])
            if endpoint and endpoint["IPAddress"]:
                key = self._keys[container["Id"]] = network, endpoint["IPAddress"]
                self._clients[key] = container["Id"], dns_client_of(app, container)
                self._changed.notify_all()

    def forget(self, container: str) -> None:
        with self._changed:
            key = self._keys.pop(container, None)
            # Another container may have been given the address since.
            if key in self._clients and self._clients[key][0] == container:
                del self._clients[key]

    @contextmanager
    def starting(self, api: APIClient, app: str, container: Document) -> Iterator[None]:
        """Wraps a container's start. Meanwhile `find` waits for unknown addresses."""
        network = container["HostConfig"].get("NetworkMode", "")
        with self._changed:
            self._starting[network] += 1
        try:
            yield
            self.record(app, api.inspect_container(container["Id"]))
        finally:
            with self._changed:
                self._starting -= Counter([network])
                self._changed.notify_all()
