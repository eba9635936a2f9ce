"""Which container has which address on the local bridges, so that DNS knows who asks."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from docker import APIClient

from serviced_sched.runtime.docker.container import Document, asker_of
from serviced_sched.runtime.interface import Asker

_LONGEST_WAIT = 2.0  # less than Docker waits for an answer


class Askers:
    """A container asks on the network on which it was created, so only that address is kept."""

    def __init__(self) -> None:
        self._at: dict[tuple[str, str], tuple[str, Asker]] = {}  # by network and address
        self._places: dict[str, tuple[str, str]] = {}  # by container id
        self._starting = Counter[str]()  # by network
        self._changed = threading.Condition()

    def at(self, network: str, address: str) -> Asker | None:
        """A container can ask before Docker has said which address it got, so this may wait."""
        place = network, address
        with self._changed:
            self._changed.wait_for(
                lambda: place in self._at or not self._starting[network], _LONGEST_WAIT
            )
            return self._at[place][1] if place in self._at else None

    def record(self, app: str, container: Document) -> None:
        network = container["HostConfig"].get("NetworkMode", "")
        joined = (container["NetworkSettings"]["Networks"] or {}).get(network)
        with self._changed:
            self.forget(container["Id"])
            if joined and joined["IPAddress"]:
                place = self._places[container["Id"]] = network, joined["IPAddress"]
                self._at[place] = container["Id"], asker_of(app, container)
                self._changed.notify_all()

    def forget(self, container: str) -> None:
        with self._changed:
            place = self._places.pop(container, None)
            # Another container may have been given the address since.
            if place in self._at and self._at[place][0] == container:
                del self._at[place]

    @contextmanager
    def starting(self, api: APIClient, app: str, container: Document) -> Iterator[None]:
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
