"""Grants and quotas."""

from typing import Any

from serviced_sched.client.connection import Connection, segment


class GrantCalls(Connection):
    def grants(self) -> Any:
        return self._call("GET", "/v1/grants")

    def set_grant(self, app: str, **parts: Any) -> Any:
        """Of pools, hosts, datastores, networks, shared_domains, privileges and the quota's parts.

        Those are cpu, memory and instances. None lifts a limit, or withdraws what was allowed.
        """
        return self._call("POST", _path(app), json=parts)

    def remove_grant(self, app: str) -> Any:
        return self._call("POST", f"{_path(app)}/remove")


def _path(app: str) -> str:
    return f"/v1/grants/{app if app == '*' else segment(app, 'app')}"
