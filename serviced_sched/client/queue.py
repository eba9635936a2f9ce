"""Jobs, the queue's filters, and the cluster's settings."""

from collections.abc import Mapping
from typing import Any

from serviced_sched.client.connection import Connection, States, segment


class QueueCalls(Connection):
    def jobs(
        self,
        *,
        app: str | None = None,
        host: str | None = None,
        state: States = (),
        limit: int | None = None,
    ) -> Any:
        return self._list("/v1/jobs", limit, app=app, host=host, state=state)

    def job(self, id: str) -> Any:
        return self._call("GET", f"/v1/jobs/{segment(id, 'job')}")

    def cancel(self, id: str) -> Any:
        return self._call("POST", f"/v1/jobs/{segment(id, 'job')}/cancel")

    def reprioritise(self, id: str, priority: int | str) -> Any:
        path = f"/v1/jobs/{segment(id, 'job')}/priority"
        return self._call("POST", path, json={"priority": priority})

    def filters(self) -> Any:
        return self._call("GET", "/v1/filters")

    def add_filter(
        self, action: str, *, when: str = "", limit: int = 0, priority: int = 0, reason: str = ""
    ) -> Any:
        """`action` is accept, pause, reject or rate-limit."""
        rule = {"action": action, "when": when, "limit": limit, "priority": priority}
        return self._call("POST", "/v1/filters", json=rule | {"reason": reason})

    def remove_filter(self, id: str) -> Any:
        return self._call("POST", f"/v1/filters/{segment(id, 'filter')}/remove")

    def init(self, settings: Mapping[str, Any]) -> Any:
        """Raises Blocked if the cluster has other settings stored already."""
        return self._call("POST", "/v1/settings", json={"settings": settings, "init": True})

    def settings(self) -> Any:
        return self._call("GET", "/v1/settings")

    def configure(self, settings: Mapping[str, Any]) -> Any:
        return self._call("POST", "/v1/settings", json={"settings": settings})
