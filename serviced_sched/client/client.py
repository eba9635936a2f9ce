"""Looking at the cluster, and defining and controlling its services.

Maintenance, rebalancing and redundancy.

Jobs, the queue's filters, and the cluster's settings.

Grants and quotas.

Schedules.

Secrets. No call returns a value.

Tokens.

Volumes.

The cluster network.

Copies of the store.

One method for each route. Results are the routes' JSON, as docs/api.md describes it.
"""

from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from serviced_sched.client.connection import Connection, States, check_path_segment, without_none
from serviced_sched.model.errors import BadInput
from serviced_sched.model.names import check_name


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
        filters = without_none(app=app, host=host, pool=pool, state=state, rolled_back=rolled_back)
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
        filters = without_none(app=app, host=host, pool=pool, state=state)
        return self._list("/v1/instances", limit, service=services, **filters)

    def endpoints(
        self,
        *services: str,
        app: str | None = None,
        port: int | None = None,
        network: str | None = None,
    ) -> Any:
        query = without_none(app=app, port=port, network=network) | {"service": list(services)}
        return self._call("GET", "/v1/endpoints", params=query)

    def explain(self, service: str, index: int | None = None) -> Any:
        path = f"/v1/services/{check_path_segment(service, 'service')}/explanation"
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
        body |= without_none(without=list(without) or None)
        return self._call(
            "POST",
            "/v1/plan",
            json=body | without_none(optimize=optimize),
            no_read_timeout=optimize is not None,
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
        exact = without_none(optimize=optimize, proposal=proposal or None, job=job)
        return self._call(
            "POST", "/v1/apply", json=body | exact, no_read_timeout=optimize is not None
        )

    def scale(self, service: str, instances: int) -> Any:
        path = f"/v1/services/{check_path_segment(service, 'service')}/scale"
        return self._call("POST", path, json={"instances": instances})

    def command(
        self,
        verb: str,
        *services: str,
        app: str | None = None,
        job: Mapping[str, Any] | None = None,
    ) -> Any:
        """`verb` is start, stop, pause, restart, hold, release or remove."""
        path = f"/v1/commands/{check_path_segment(verb, 'command')}"
        return self._call(
            "POST", path, json={"services": services, "app": app} | without_none(job=job)
        )

    def history(self, service: str) -> Any:
        return self._call("GET", f"/v1/services/{check_path_segment(service, 'service')}/history")

    def rollback(
        self,
        service: str,
        *,
        to: int | None = None,
        dry_run: bool = False,
        job: Mapping[str, Any] | None = None,
    ) -> Any:
        path = f"/v1/services/{check_path_segment(service, 'service')}/rollback"
        return self._call("POST", path, json={"to": to, "dry_run": dry_run} | without_none(job=job))

    def logs(self, id: str, *, tail: int | None = None, follow: bool = False) -> Iterator[bytes]:
        """The output of the copy with this `id`, as `instances` gives it."""
        params = {"follow": follow} | ({} if tail is None else {"tail": tail})
        path = f"/v1/instances/{check_path_segment(id, 'instance')}/logs"
        with self._request("GET", path, params=params, no_read_timeout=follow) as response:
            yield from response.iter_bytes()


class MovingCalls(Connection):
    def reschedule(
        self,
        service: str,
        index: int,
        *,
        to: str = "",
        dry_run: bool = False,
        job: Mapping[str, Any] | None = None,
    ) -> Any:
        path = f"/v1/services/{check_path_segment(service, 'service')}/reschedule"
        body = {"index": index, "to": to, "dry_run": dry_run} | without_none(job=job)
        return self._call("POST", path, json=body)

    def cordon(self, host: str) -> Any:
        return self._call("POST", f"/v1/hosts/{check_path_segment(host, 'host')}/cordon")

    def uncordon(self, host: str) -> Any:
        return self._call("POST", f"/v1/hosts/{check_path_segment(host, 'host')}/uncordon")

    def drain(
        self,
        host: str,
        *,
        ignore_soft: bool = False,
        dry_run: bool = False,
        job: Mapping[str, Any] | None = None,
    ) -> Any:
        body = {"ignore_soft": ignore_soft, "dry_run": dry_run} | without_none(job=job)
        return self._call("POST", f"/v1/hosts/{check_path_segment(host, 'host')}/drain", json=body)

    def remove_host(self, host: str, *, force: bool = False, dry_run: bool = False) -> Any:
        body = {"force": force, "dry_run": dry_run}
        return self._call("POST", f"/v1/hosts/{check_path_segment(host, 'host')}/remove", json=body)

    def declare_dead(self, host: str, *, dry_run: bool = False) -> Any:
        path = f"/v1/hosts/{check_path_segment(host, 'host')}/dead"
        return self._call("POST", path, json={"dry_run": dry_run})

    def brake(self) -> Any:
        return self._call("GET", "/v1/brake")

    def release_brake(self, *, pool: str | None = None, dry_run: bool = False) -> Any:
        return self._call(
            "POST", "/v1/brake/release", json={"dry_run": dry_run} | without_none(pool=pool)
        )

    def score(self) -> Any:
        return self._call("GET", "/v1/score")

    def rebalance(
        self,
        *,
        max_moves: int | None = None,
        consolidate: bool = False,
        pool: str | None = None,
        dry_run: bool = False,
        job: Mapping[str, Any] | None = None,
    ) -> Any:
        body = {"max_moves": max_moves, "consolidate": consolidate, "pool": pool} | without_none(
            job=job
        )
        return self._call(
            "POST", "/v1/rebalance", json=body | {"dry_run": dry_run}, no_read_timeout=True
        )

    def check(self, *, lose: str = "host", time_limit: float | None = None) -> Any:
        params = without_none(lose=lose, time_limit=time_limit)
        return self._call("GET", "/v1/check", params=params, no_read_timeout=True)

    def capacity(
        self,
        service: str | None = None,
        *,
        cpu: str | None = None,
        memory: str | None = None,
        pool: str | None = None,
        lose: str | None = None,
    ) -> Any:
        """Of a service, or of a size written as in a definition file."""
        params = without_none(service=service, cpu=cpu, memory=memory, pool=pool, lose=lose)
        return self._call("GET", "/v1/capacity", params=params, no_read_timeout=True)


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
        return self._call("GET", f"/v1/jobs/{check_path_segment(id, 'job')}")

    def cancel(self, id: str) -> Any:
        return self._call("POST", f"/v1/jobs/{check_path_segment(id, 'job')}/cancel")

    def reprioritise(self, id: str, priority: int | str) -> Any:
        path = f"/v1/jobs/{check_path_segment(id, 'job')}/priority"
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
        return self._call("POST", f"/v1/filters/{check_path_segment(id, 'filter')}/remove")

    def init(self, settings: Mapping[str, Any]) -> Any:
        """Raises Blocked if the cluster has other settings stored already."""
        return self._call("POST", "/v1/settings", json={"settings": settings, "init": True})

    def settings(self) -> Any:
        return self._call("GET", "/v1/settings")

    def configure(self, settings: Mapping[str, Any]) -> Any:
        return self._call("POST", "/v1/settings", json={"settings": settings})


class GrantCalls(Connection):
    def grants(self) -> Any:
        return self._call("GET", "/v1/grants")

    def set_grant(self, app: str, **parts: Any) -> Any:
        """Of pools, hosts, datastores, networks, shared_domains, privileges and the quota's parts.

        Those are cpu, memory and instances. None lifts a limit, or withdraws what was allowed.
        """
        return self._call("POST", _grant_path(app), json=parts)

    def remove_grant(self, app: str) -> Any:
        return self._call("POST", f"{_grant_path(app)}/remove")


def _grant_path(app: str) -> str:
    return f"/v1/grants/{app if app == '*' else check_path_segment(app, 'app')}"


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
        what = without_none(
            name=name, action=action, services=services, app=app, instances=instances
        )
        when = without_none(at=at, cron=cron, timezone=timezone)
        return self._call("POST", "/v1/schedules", json=what | when)

    def remove_schedule(self, id: str) -> Any:
        """`id` is APP.NAME, or a rebalance's bare name."""
        return self._call("POST", f"/v1/schedules/{check_path_segment(id, 'schedule')}/remove")


class SecretCalls(Connection):
    def secrets(self) -> Any:
        return self._call("GET", "/v1/secrets")

    def set_secret(self, app: str, name: str, value: str | bytes, *, force: bool = False) -> Any:
        return self._call("POST", _secret_path(app, name), json={**_body(value), "force": force})

    def compare_secret(self, app: str, name: str, value: str | bytes) -> Any:
        return self._call("POST", f"{_secret_path(app, name)}/compare", json=_body(value))

    def remove_secret(self, app: str, name: str) -> Any:
        return self._call("POST", f"{_secret_path(app, name)}/remove")

    def rekey_secrets(self) -> Any:
        return self._call("POST", "/v1/secrets/rekey")


def _body(value: str | bytes) -> dict[str, str]:
    return {"value": value} if isinstance(value, str) else {"base64": b64encode(value).decode()}


def _secret_path(app: str, name: str) -> str:
    return f"/v1/secrets/{check_path_segment(app, 'app')}/{check_path_segment(name, 'secret')}"


class TokenCalls(Connection):
    def whoami(self) -> Any:
        return self._call("GET", "/v1/whoami")

    def tokens(self) -> Any:
        return self._call("GET", "/v1/tokens")

    def create_token(
        self, name: str, role: str, *, apps: Sequence[str] = (), expires: str | None = None
    ) -> Any:
        """`expires` is a duration like 30d, or an ISO 8601 time."""
        try:
            check_name(name)
        except ValueError as error:
            raise BadInput(str(error)) from None
        body = {"role": role, "apps": apps, "expires": expires}
        return self._call("POST", f"/v1/tokens/{name}", json=body)

    def revoke_token(self, name: str) -> Any:
        if "." in name:  # it must reach neither a URL nor a message
            raise BadInput("give the token's name, which is the part before its dot")
        return self._call("POST", f"/v1/tokens/{check_path_segment(name, 'token')}/revoke")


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
        which = without_none(name=name, app=app, host=host, index=index, service=service)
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
        which = without_none(name=name, app=app, host=host, index=index, service=service)
        return self._call("POST", "/v1/volumes/remove", json=which | {"dry_run": dry_run})


class NetworkCalls(Connection):
    def network_paths(self, hosts: Iterable[str] = (), *, timeout: float | None = None) -> Any:
        """It may take three times `timeout`, so give the client a longer one."""
        params = without_none(host=list(hosts), timeout=timeout)
        return self._call("GET", "/v1/network/paths", params=params)


class BackupCalls(Connection):
    def backup(self) -> bytes:
        """The file that `serviced-sched restore` reads."""
        with self._request("GET", "/v1/backup") as response:
            return response.read()


class Client(
    ServiceCalls,
    MovingCalls,
    QueueCalls,
    ScheduleCalls,
    TokenCalls,
    GrantCalls,
    SecretCalls,
    BackupCalls,
    VolumeCalls,
    NetworkCalls,
):
    """With no arguments it finds the agent and the token as the command line does."""
