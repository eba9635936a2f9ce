"""The cluster network."""

from collections.abc import Iterable
from typing import Any

from serviced_sched.client.connection import Connection, given


class NetworkCalls(Connection):
    def network_paths(self, hosts: Iterable[str] = (), *, timeout: float | None = None) -> Any:
        """It may take three times `timeout`, so give the client a longer one."""
        params = given(host=list(hosts), timeout=timeout)
        return self._call("GET", "/v1/network/paths", params=params)
