"""A bridge network for each app, on which its containers find each other by name."""

import logging
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from docker import APIClient
from docker.errors import APIError, NotFound

from serviced_sched.runtime.docker.container import PREFIX, Document, Link
from serviced_sched.runtime.docker.own_dns import OwnDns
from serviced_sched.runtime.interface import NameService, Resolvers

log = logging.getLogger(__name__)

_MTU = "com.docker.network.driver.mtu"
_NO_ROOM = ("non-overlapping", "fully subnetted")  # as older and newer daemons put it

# Shared, since the hosts of `up` are threads of one process and share their networks.
_lock = threading.Lock()
_joining = Counter[str]()  # by network: containers that are being made, and so not yet listed


class _Served(NamedTuple):
    network: str  # its id
    resolvers: Resolvers


class Networks:
    def __init__(self, cluster: str, machine: str, names: NameService | None) -> None:
        self._cluster, self._machine, self._names = cluster, machine, names
        self._served: dict[str, _Served] = {}  # by app
        self.own_dns = OwnDns()

    def name_of(self, app: str) -> str:
        return f"{PREFIX}.{app}.{self._machine}.{self._cluster[:12]}"

    @contextmanager
    def joining(self, api: APIClient, app: str) -> Iterator[Link | None]:
        """The network stays while a container is made. None if Docker has no room for it."""
        name = self.name_of(app)
        with _lock:
            network = self._find(api, app) or self._create(api, app)
            link = Link(name, network["Id"], self._serve(app, network)) if network else None
            _joining[name] += 1
        is_joined = False
        try:
            yield link
            is_joined = True
        finally:
            with _lock:
                _joining.subtract([name])
                if not _joining[name]:
                    del _joining[name]
            if not is_joined:
                self.prune(api, app)

    def prune(self, api: APIClient, app: str) -> None:
        """Docker would let it go while stopped containers are on it, which then could not start."""
        name = self.name_of(app)
        with _lock:
            if _joining[name] or api.containers(all=True, limit=1, filters={"network": name}):
                return
            if self._served.pop(app, None) and self._names:
                self._names.withdraw(app)
            with suppress(APIError):  # it is gone, or somebody else has just joined it
                api.remove_network(name)

    def recover(self, api: APIClient) -> None:
        """Answer again on the last agent's networks, and remove those that it left empty."""
        for network in api.networks(filters={"label": [*map("=".join, self._labels().items())]}):
            app = network["Labels"].get(f"{PREFIX}.app", "")
            if network["Name"] == self.name_of(app):
                self.prune(api, app)
                with _lock:
                    if kept := self._find(api, app):
                        self._serve(app, kept)

    def _labels(self) -> dict[str, str]:
        return {f"{PREFIX}.cluster": self._cluster, f"{PREFIX}.host": self._machine}

    def _find(self, api: APIClient, app: str) -> Document | None:
        with suppress(NotFound):
            network: Document = api.inspect_network(self.name_of(app))
            return network
        return None

    def _create(self, api: APIClient, app: str) -> Document | None:
        options: dict[str, str] = {}
        with suppress(NotFound):  # the daemon's --mtu holds for its default bridge alone
            inherited = api.inspect_network("bridge")["Options"]
            options = {key: value for key, value in inherited.items() if key == _MTU}
        labels = self._labels() | {f"{PREFIX}.app": app}
        try:
            api.create_network(self.name_of(app), "bridge", options, None, True, labels=labels)
        except APIError as error:
            if not any(words in str(error.explanation) for words in _NO_ROOM):
                raise
            log.warning(
                "Docker has no address range left for app %s, whose containers go on the default "
                "bridge and find no service by name; set default-address-pools in daemon.json",
                app,
            )
        return self._find(api, app)

    def _serve(self, app: str, network: Document) -> Resolvers:
        served = self._served.get(app)
        if not (served and served.network == network["Id"] and served.resolvers.servers):
            own = next((r for r in network["IPAM"]["Config"] or () if r.get("Gateway")), None)
            found = Resolvers()
            if self._names and own:
                has_own_servers = partial(self.own_dns.is_used_at, app)
                found = self._names.serve(app, own["Gateway"], own["Subnet"], has_own_servers)
            served = self._served[app] = _Served(network["Id"], found)
        return served.resolvers
