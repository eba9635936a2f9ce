"""Keeps a Docker network from being removed while a container is about to start on it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from weakref import WeakValueDictionary

from docker import APIClient
from docker.errors import APIError, NotFound

from serviced_sched.runtime.docker.container import Document


class NetworkGuard:
    """Guards one network. Hold `lock` to create or remove it; other networks are not blocked."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.lock = threading.RLock()
        self.joiners = 0  # containers that are being created or started

    def find(self, api: APIClient) -> Document | None:
        with suppress(NotFound):
            network: Document = api.inspect_network(self.name)
            return network
        return None

    @contextmanager
    def joining(
        self, ensure: Callable[[], Document], prune: Callable[[], None]
    ) -> Iterator[Document]:
        """Yields the network, and keeps it from being removed until the block ends.

        `ensure` finds or creates the network. `prune` is called if the block fails.
        """
        with self.lock:
            network = ensure()
            self.joiners += 1
        is_joined = False
        try:
            yield network
            is_joined = True
        finally:
            with self.lock:
                self.joiners -= 1
            if not is_joined:
                prune()

    def is_unused(self, api: APIClient) -> bool:
        """Whether no container uses the network. Stopped ones count, though Docker ignores them."""
        filters = {"network": self.name}
        return not (self.joiners or api.containers(all=True, limit=1, filters=filters))

    def remove(self, api: APIClient) -> bool:
        """Returns whether the network is gone. Docker refuses while a container runs on it."""
        try:
            api.remove_network(self.name)
        except APIError as error:
            return isinstance(error, NotFound)
        return True


# The guards are global, since the hosts of `up` are threads of one process and share networks.
_guards = WeakValueDictionary[str, NetworkGuard]()
_guards_lock = threading.Lock()


def guard_of(name: str) -> NetworkGuard:
    with _guards_lock:
        return _guards.setdefault(name, NetworkGuard(name))


def subnets_of(network: Document) -> list[str]:
    return [each["Subnet"] for each in network["IPAM"]["Config"] or () if each.get("Subnet")]
