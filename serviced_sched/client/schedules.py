"""Schedules."""

from typing import Any

from serviced_sched.client.connection import Connection, given, segment


class ScheduleCalls(Connection):
    def schedules(self) -> Any:
        return self._call("GET", "/v1/schedules")

    def add_schedule(
        self,
        name: str,
        action: str,
        *services: str,
        app: str | None = None,
        instances: int | None = None,
        at: str | None = None,
        cron: str | None = None,
        timezone: str | None = None,
    ) -> Any:
        """`at` is an ISO time, or like +10m."""
        what = given(name=name, action=action, services=services, app=app, instances=instances)
        when = given(at=at, cron=cron, timezone=timezone)
        return self._call("POST", "/v1/schedules", json=what | when)

    def remove_schedule(self, id: str) -> Any:
        """`id` is APP.NAME, or a rebalance's bare name."""
        return self._call("POST", f"/v1/schedules/{segment(id, 'schedule')}/remove")
