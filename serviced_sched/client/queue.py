"""Jobs, the queue's filters, and the cluster's settings."""

from collections.abc import Mapping
from typing import Any

from serviced_sched.client.connection import Connection, segment


class QueueCalls(Connection):
    def jobs(self) -> Any:
        return self._call("GET", "/v1/jobs")

    def job(self, id: str) -> Any:
        return self._call("GET", f"/v1/jobs/{segment(id, 'job')}")

    def cancel(self, id: str) -> Any:
        return self._call("POST", f"/v1/jobs/{segment(id, 'job')}/cancel")

    def settings(self) -> Any:
        return self._call("GET", "/v1/settings")

    def configure(self, settings: Mapping[str, Any]) -> Any:
        return self._call("POST", "/v1/settings", json={"settings": settings})
