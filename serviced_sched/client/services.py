"""Looking at the cluster, and defining and controlling its services."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from serviced_sched.client.connection import Connection, States, given, segment


class ServiceCalls(Connection):
    def status(self) -> Any:
        return self._call("GET", "/v1/status")

    def hosts(
        self,
        *,
        host: str | None = None,
        pool: str | None = None,
        state: States = (),
        limit: int | None = None,
    ) -> Any:
        return self._list("/v1/hosts", limit, host=host, pool=pool, state=state)

    def services(
        self,
        *names: str,
        app: str | None = None,
        host: str | None = None,
        pool: str | None = None,
        state: States = (),
        keys: Sequence[str] = (),
        rolled_back: bool | None = None,
        limit: int | None = None,
    ) -> Any:
        """`keys` are APP.NAME. Unlike `names`, they may be of services that are removed or gone."""
        filters = given(app=app, host=host, pool=pool, state=state, rolled_back=rolled_back)
        return self._list("/v1/services", limit, service=names, key=keys, **filters)

    def instances(
        self,
        *services: str,
        app: str | None = None,
        host: str | None = None,
        pool: str | None = None,
        state: States = (),
        limit: int | None = None,
    ) -> Any:
        filters = given(app=app, host=host, pool=pool, state=state)
        return self._list("/v1/instances", limit, service=services, **filters)

    def endpoints(
        self,
        *services: str,
        app: str | None = None,
        port: int | None = None,
        network: str | None = None,
    ) -> Any:
        query = given(app=app, port=port, network=network) | {"service": list(services)}
        return self._call("GET", "/v1/endpoints", params=query)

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
