"""Looking at the cluster, and defining and controlling its services."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from serviced_sched.client.connection import Connection, given, segment


class ServiceCalls(Connection):
    def status(self) -> Any:
        return self._call("GET", "/v1/status")

    def hosts(self) -> Any:
        return self._call("GET", "/v1/hosts")

    def services(self, *names: str, app: str | None = None) -> Any:
        return self._call("GET", "/v1/services", params=_selection(names, app))

    def instances(self, *services: str, app: str | None = None) -> Any:
        return self._call("GET", "/v1/instances", params=_selection(services, app))

    def explain(self, service: str, index: int | None = None) -> Any:
        path = f"/v1/services/{segment(service, 'service')}/explanation"
        return self._call("GET", path, params={} if index is None else {"index": index})

    def snapshot(self) -> Any:
        return self._call("GET", "/v1/snapshot")

    def events(self, after: str | None = None) -> Any:
        return self._call("GET", "/v1/events", params={"after": after} if after else {})

    def plan(
        self,
        definitions: Mapping[str, Any] | None = None,
        *,
        prune: bool = False,
        optimize: Mapping[str, Any] | None = None,
        without: Sequence[str] = (),
    ) -> Any:
        """`optimize` may hold `time_limit` and `fewest_hosts`. `without` names hosts to lose."""
        body = {"definitions": definitions or {}, "prune": prune}
        body |= given(without=list(without) or None)
        return self._call(
            "POST", "/v1/plan", json=body | given(optimize=optimize), endless=optimize is not None
        )

    def apply(
        self,
        definitions: Mapping[str, Any],
        *,
        prune: bool = False,
        expect: Mapping[str, str] | None = None,
        optimize: Mapping[str, Any] | None = None,
        proposal: Sequence[Mapping[str, Any]] | None = None,
        job: Mapping[str, Any] | None = None,
    ) -> Any:
        """`job` may hold `priority`, `reason` and `after`, here and wherever jobs are made."""
        body = {"definitions": definitions, "prune": prune, "expect": expect}
        exact = given(optimize=optimize, proposal=proposal or None, job=job)
        return self._call("POST", "/v1/apply", json=body | exact, endless=optimize is not None)

    def scale(self, service: str, instances: int) -> Any:
        path = f"/v1/services/{segment(service, 'service')}/scale"
        return self._call("POST", path, json={"instances": instances})

    def command(
        self,
        verb: str,
        *services: str,
        app: str | None = None,
        job: Mapping[str, Any] | None = None,
    ) -> Any:
        """`verb` is start, stop, pause, restart, hold, release or remove."""
        path = f"/v1/commands/{segment(verb, 'command')}"
        return self._call("POST", path, json={"services": services, "app": app} | given(job=job))

    def history(self, service: str) -> Any:
        return self._call("GET", f"/v1/services/{segment(service, 'service')}/history")

    def rollback(
        self,
        service: str,
        *,
        to: int | None = None,
        dry_run: bool = False,
        job: Mapping[str, Any] | None = None,
    ) -> Any:
        path = f"/v1/services/{segment(service, 'service')}/rollback"
        return self._call("POST", path, json={"to": to, "dry_run": dry_run} | given(job=job))

    def logs(self, id: str, *, tail: int | None = None, follow: bool = False) -> Iterator[bytes]:
        """The output of the copy with this `id`, as `instances` gives it."""
        params = {"follow": follow} | ({} if tail is None else {"tail": tail})
        path = f"/v1/instances/{segment(id, 'instance')}/logs"
        with self._answer("GET", path, params=params, endless=follow) as response:
            yield from response.iter_bytes()


def _selection(names: Sequence[str], app: str | None) -> dict[str, Any]:
    return {"service": list(names)} | ({} if app is None else {"app": app})
