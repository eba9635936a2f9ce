"""Volumes."""

from typing import Any

from serviced_sched.client.connection import Connection, given


class VolumeCalls(Connection):
    def volumes(self) -> Any:
        return self._call("GET", "/v1/volumes")

    def adopt_volume(
        self,
        name: str,
        *,
        app: str | None = None,
        host: str | None = None,
        index: int | None = None,
        service: str | None = None,
    ) -> Any:
        which = given(name=name, app=app, host=host, index=index, service=service)
        return self._call("POST", "/v1/volumes/adopt", json=which)

    def remove_volume(
        self,
        name: str,
        *,
        app: str | None = None,
        host: str | None = None,
        index: int | None = None,
        service: str | None = None,
        dry_run: bool = False,
    ) -> Any:
        """Deletes their data without asking. They stay in `volumes()` until they are gone."""
        which = given(name=name, app=app, host=host, index=index, service=service)
        return self._call("POST", "/v1/volumes/remove", json=which | {"dry_run": dry_run})
