"""`Client`, which has one method for each route of the HTTP API."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import IO, TYPE_CHECKING, Any, Literal, Unpack, overload

from serviced_sched.client.connection import (
    Answer,
    Connection,
    States,
    check_path_segment,
    without_none,
)
from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.model.gzip_stream import GzipUpload
from serviced_sched.model.named_resources import as_pairs
from serviced_sched.model.names import check_name
from serviced_sched.security.join_token import join_token_id

if TYPE_CHECKING:
    from serviced_sched.client.debug import CommandOptions
    from serviced_sched.model import api
    from serviced_sched.model.debug import CommandResult


class Client(Connection):
    """Calls an agent. With no arguments, it finds the agent and the token as the command line does.

    Each result is the route's JSON as plain dictionaries and lists, which docs/api.md describes.
    `serviced_sched.client.types` has their types. Each method that changes something takes
    `dry_run`, and then gives its answer but stores nothing.
    """

    # The cluster and its services

    def status(self) -> api.Status:
        return self._call("GET", "/v1/status")

    def hosts(
        self,
        *,
        host: str | None = None,
        pool: str | None = None,
        state: States = (),
        limit: int | None = None,
    ) -> list[api.HostRow]:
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
    ) -> list[api.ServiceRow]:
        """Lists services. `keys` are APP.NAME, and may name services that are removed or gone."""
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
    ) -> list[api.InstanceRow]:
        filters = without_none(app=app, host=host, pool=pool, state=state)
        return self._list("/v1/instances", limit, service=services, **filters)

    def stats(
        self,
        *services: str,
        app: str | None = None,
        host: str | None = None,
        pool: str | None = None,
    ) -> list[api.InstanceStats]:
        query = without_none(app=app, host=host, pool=pool) | {"service": list(services)}
        return self._call("GET", "/v1/stats", params=query)

    def service_stats(
        self,
        *services: str,
        app: str | None = None,
        host: str | None = None,
        pool: str | None = None,
    ) -> list[api.ServiceStats]:
        query = without_none(app=app, host=host, pool=pool) | {"service": list(services)}
        return self._call("GET", "/v1/stats/services", params=query)

    def host_stats(
        self,
        *services: str,
        app: str | None = None,
        host: str | None = None,
        pool: str | None = None,
    ) -> list[api.HostStats]:
        query = without_none(app=app, host=host, pool=pool) | {"service": list(services)}
        return self._call("GET", "/v1/stats/hosts", params=query)

    def recommend(
        self, *services: str, app: str | None = None, min_history: float | None = None
    ) -> list[api.Recommendation]:
        query = without_none(app=app, min_history=min_history) | {"service": list(services)}
        return self._call("GET", "/v1/recommendations", params=query)

    def recommended_hosts(
        self, *services: str, app: str | None = None, min_history: float | None = None
    ) -> api.RecommendedHosts:
        query = without_none(app=app, min_history=min_history) | {"service": list(services)}
        return self._call("GET", "/v1/recommendations/hosts", params=query)

    def endpoints(
        self,
        *services: str,
        app: str | None = None,
        port: int | None = None,
        network: str | None = None,
    ) -> list[api.EndpointRow]:
        query = without_none(app=app, port=port, network=network) | {"service": list(services)}
        return self._call("GET", "/v1/endpoints", params=query)

    def explain(self, service: str, index: int | None = None) -> api.Explanation:
        path = f"/v1/services/{check_path_segment(service, 'service')}/explanation"
        return self._call("GET", path, params={} if index is None else {"index": index})

    def snapshot(self) -> api.DefinitionDocument:
        return self._call("GET", "/v1/snapshot")

    def events(self, after: str | None = None) -> api.Events:
        return self._call("GET", "/v1/events", params={"after": after} if after else {})

    def plan(
        self,
        definitions: Mapping[str, Any] | None = None,
        *,
        prune: bool = False,
        optimize: Mapping[str, Any] | None = None,
        without: Sequence[str] = (),
        builds: Mapping[str, str] | None = None,
    ) -> api.Plan:
        """Returns what `apply` would do, and stores nothing.

        `optimize` may hold `time_limit` and `fewest_hosts`. `without` names hosts to treat as lost.
        """
        body = {"definitions": definitions or {}, "prune": prune}
        body |= without_none(without=list(without) or None, builds=builds or None)
        return self._call(
            "POST",
            "/v1/plan",
            is_read=True,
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
        dry_run: bool = False,
        builds: Mapping[str, str] | None = None,
    ) -> api.ApplyResult:
        """Stores definitions. `builds` names the exact image of some services, by APP.NAME.

        Here and in every method that creates jobs, `job` may hold `priority`, `reason` and `after`.
        """
        body = {"definitions": definitions, "prune": prune, "expect": expect}
        optional = without_none(
            optimize=optimize, proposal=proposal or None, job=job, builds=builds or None
        )
        is_slow = optimize is not None or builds is not None  # Images may have to be copied.
        return self._change(dry_run, "/v1/apply", json=body | optional, no_read_timeout=is_slow)

    def images(self) -> list[api.ImageRow]:
        return self._call("GET", "/v1/images")

    def find_blobs(self, app: str, digests: Sequence[str]) -> api.FoundBlobs:
        """Returns which layers, image configs and bundles the app need not send."""
        path = f"/v1/apps/{check_path_segment(app, 'app')}/blobs/find"
        return self._call("POST", path, is_read=True, json={"digests": list(digests)})

    def upload_blob(
        self,
        app: str,
        digest: str,
        file: IO[bytes],
        *,
        is_gzip: bool = False,
        dry_run: bool = False,
    ) -> api.StoredBlob:
        """Streams a seekable file, whose uncompressed content has this digest, like sha256:HEX."""
        check_path_segment(digest.removeprefix("sha256:"), "blob")
        path = f"/v1/apps/{check_path_segment(app, 'app')}/blobs/{digest}"
        content, params = GzipUpload(file, is_gzip), {"dry_run": True} if dry_run else {}
        # Storing a blob twice does no harm, so after a failure it may go to another agent.
        return self._call("POST", path, is_read=True, content=content, params=params)

    @overload
    def scale(
        self,
        service: str,
        instances: int,
        *,
        dry_run: Literal[False] = False,
        expect: Mapping[str, str] | None = None,
    ) -> api.ChangeResult: ...

    @overload
    def scale(
        self,
        service: str,
        instances: int,
        *,
        dry_run: Literal[True],
        expect: Mapping[str, str] | None = None,
    ) -> api.Plan: ...

    def scale(
        self,
        service: str,
        instances: int,
        *,
        dry_run: bool = False,
        expect: Mapping[str, str] | None = None,
    ) -> api.ChangeResult | api.Plan:
        """With a dry run's `expect`, this raises Stale if the service has changed since."""
        path = f"/v1/services/{check_path_segment(service, 'service')}/scale"
        return self._change(dry_run, path, json=without_none(instances=instances, expect=expect))

    @overload
    def command(
        self,
        verb: str,
        *services: str,
        app: str | None = None,
        dry_run: Literal[False] = False,
        expect: Mapping[str, str] | None = None,
        job: Mapping[str, Any] | None = None,
    ) -> api.ChangeResult: ...

    @overload
    def command(
        self,
        verb: str,
        *services: str,
        app: str | None = None,
        dry_run: Literal[True],
        expect: Mapping[str, str] | None = None,
        job: Mapping[str, Any] | None = None,
    ) -> api.Plan: ...

    def command(
        self,
        verb: str,
        *services: str,
        app: str | None = None,
        dry_run: bool = False,
        expect: Mapping[str, str] | None = None,
        job: Mapping[str, Any] | None = None,
    ) -> api.ChangeResult | api.Plan:
        """`verb` is start, stop, pause, restart, hold, release or remove."""
        path = f"/v1/commands/{check_path_segment(verb, 'command')}"
        body = {"services": services, "app": app} | without_none(expect=expect, job=job)
        return self._change(dry_run, path, json=body)

    def history(self, service: str) -> list[api.VersionRow]:
        return self._call("GET", f"/v1/services/{check_path_segment(service, 'service')}/history")

    @overload
    def rollback(
        self,
        service: str,
        *,
        to: int | None = None,
        dry_run: Literal[False] = False,
        expect: Mapping[str, str] | None = None,
        job: Mapping[str, Any] | None = None,
    ) -> api.RollbackResult: ...

    @overload
    def rollback(
        self,
        service: str,
        *,
        to: int | None = None,
        dry_run: Literal[True],
        expect: Mapping[str, str] | None = None,
        job: Mapping[str, Any] | None = None,
    ) -> api.Plan: ...

    @overload
    def rollback(
        self,
        service: str,
        *,
        to: int | None = None,
        dry_run: bool,
        expect: Mapping[str, str] | None = None,
        job: Mapping[str, Any] | None = None,
    ) -> api.RollbackResult | api.Plan: ...

    def rollback(
        self,
        service: str,
        *,
        to: int | None = None,
        dry_run: bool = False,
        expect: Mapping[str, str] | None = None,
        job: Mapping[str, Any] | None = None,
    ) -> api.RollbackResult | api.Plan:
        path = f"/v1/services/{check_path_segment(service, 'service')}/rollback"
        return self._call(
            "POST", path, json={"to": to, "dry_run": dry_run} | without_none(expect=expect, job=job)
        )

    def app_history(self, app: str) -> list[api.ApplyRow]:
        return self._call("GET", f"/v1/apps/{check_path_segment(app, 'app')}/history")

    @overload
    def rollback_app(
        self,
        app: str,
        *,
        to: int | None = None,
        dry_run: Literal[False] = False,
        expect: Mapping[str, str] | None = None,
        job: Mapping[str, Any] | None = None,
    ) -> api.AppRollbackResult: ...

    @overload
    def rollback_app(
        self,
        app: str,
        *,
        to: int | None = None,
        dry_run: Literal[True],
        expect: Mapping[str, str] | None = None,
        job: Mapping[str, Any] | None = None,
    ) -> api.AppRollbackPlan: ...

    def rollback_app(
        self,
        app: str,
        *,
        to: int | None = None,
        dry_run: bool = False,
        expect: Mapping[str, str] | None = None,
        job: Mapping[str, Any] | None = None,
    ) -> api.AppRollbackResult | api.AppRollbackPlan:
        """Undoes the app's last apply or, with `to`, all those after the one of that number."""
        path = f"/v1/apps/{check_path_segment(app, 'app')}/rollback"
        return self._change(dry_run, path, json=without_none(to=to, expect=expect, job=job))

    def log_list(
        self, *services: str, app: str | None = None, max_hosts: int | None = None
    ) -> api.LogList:
        """Lists the containers whose output can be read, including those that were replaced."""
        params = without_none(service=services, app=app, max_hosts=max_hosts)
        return self._call("GET", "/v1/logs", params=params, no_read_timeout=max_hosts is None)

    def logs(
        self,
        id: str,
        *,
        tail: int | None = None,
        follow: bool = False,
        since: float | None = None,
        timestamps: bool = False,
        kept: bool = False,
        number: int | None = None,
    ) -> Iterator[bytes]:
        """Yields the output of an instance. `id` comes from `instances()` or `log_list()`.

        With `kept`, or a `number` from `log_list()`, the container may have been removed.
        """
        params = without_none(tail=tail, since=since, number=number)
        params |= {"follow": follow, "timestamps": timestamps, "kept": kept}
        path = f"/v1/instances/{check_path_segment(id, 'instance')}/logs"
        with self._request(
            "GET", path, params=params, no_read_timeout=follow, is_stream=True
        ) as response:
            yield from response.iter_bytes()

    def exec(
        self,
        service: str,
        command: Sequence[str] = (),
        *,
        index: int | None = None,
        **options: Unpack[CommandOptions],
    ) -> CommandResult:
        """Runs a command in an instance, and waits for it. Any exit code is a result.

        Raises Unreachable if the connection breaks first.
        """
        from serviced_sched.client.debug import run_to_end
        from serviced_sched.model.debug import Exec

        return run_to_end(self, partial(Exec, service=service, index=index), command, options)

    def run(
        self,
        service: str,
        command: Sequence[str] = (),
        *,
        entrypoint: tuple[str, ...] | None = None,
        no_deps: bool = False,
        timeout: float = 600.0,
        **options: Unpack[CommandOptions],
    ) -> CommandResult:
        """Does what `exec` does, in a one-off container. `timeout` is for that to start."""
        from serviced_sched.client.debug import run_to_end
        from serviced_sched.model.debug import Run

        request = partial(
            Run, service=service, entrypoint=entrypoint, no_deps=no_deps, timeout=timeout
        )
        return run_to_end(self, request, command, options)

    # Maintenance, rebalancing and redundancy

    def reschedule(
        self,
        service: str,
        index: int,
        *,
        to: str = "",
        move_data: bool = True,
        bandwidth: int = 0,
        dry_run: bool = False,
        job: Mapping[str, Any] | None = None,
    ) -> api.MovePlan:
        path = f"/v1/services/{check_path_segment(service, 'service')}/reschedule"
        body = {"index": index, "to": to, "dry_run": dry_run} | without_none(job=job)
        return self._call(
            "POST", path, json=body | {"move_data": move_data, "bandwidth": bandwidth}
        )

    def cordon(self, host: str, *, dry_run: bool = False) -> api.CordonResult:
        return self._change(dry_run, f"/v1/hosts/{check_path_segment(host, 'host')}/cordon")

    def uncordon(self, host: str, *, dry_run: bool = False) -> api.CordonResult:
        return self._change(dry_run, f"/v1/hosts/{check_path_segment(host, 'host')}/uncordon")

    def drain(
        self,
        host: str,
        *,
        ignore_soft: bool = False,
        move_data: bool = True,
        bandwidth: int = 0,
        dry_run: bool = False,
        job: Mapping[str, Any] | None = None,
    ) -> api.MovePlan:
        body = {"ignore_soft": ignore_soft, "dry_run": dry_run} | without_none(job=job)
        body |= {"move_data": move_data, "bandwidth": bandwidth}
        return self._call("POST", f"/v1/hosts/{check_path_segment(host, 'host')}/drain", json=body)

    def remove_host(
        self, host: str, *, force: bool = False, dry_run: bool = False
    ) -> api.RemovedHostResult:
        body = {"force": force, "dry_run": dry_run}
        return self._call("POST", f"/v1/hosts/{check_path_segment(host, 'host')}/remove", json=body)

    def declare_dead(self, host: str, *, dry_run: bool = False) -> api.DeadHostResult:
        path = f"/v1/hosts/{check_path_segment(host, 'host')}/dead"
        return self._call("POST", path, json={"dry_run": dry_run})

    def brake(self) -> list[api.BrakeRow]:
        return self._call("GET", "/v1/brake")

    def release_brake(self, *, pool: str | None = None, dry_run: bool = False) -> api.BrakeRelease:
        return self._call(
            "POST", "/v1/brake/release", json={"dry_run": dry_run} | without_none(pool=pool)
        )

    def score(self) -> api.Score:
        return self._call("GET", "/v1/score")

    def rebalance(
        self,
        *,
        max_moves: int | None = None,
        consolidate: bool = False,
        pool: str | None = None,
        moves: Sequence[api.MoveRow] | None = None,
        move_data: bool = False,
        bandwidth: int = 0,
        dry_run: bool = False,
        job: Mapping[str, Any] | None = None,
    ) -> api.RebalanceResult:
        """With a dry run's `moves`, it makes exactly those, or raises Stale."""
        body = {"max_moves": max_moves, "consolidate": consolidate, "pool": pool} | without_none(
            moves=moves, move_data=move_data or None, bandwidth=bandwidth or None, job=job
        )
        return self._call(
            "POST", "/v1/rebalance", json=body | {"dry_run": dry_run}, no_read_timeout=True
        )

    def check(self, *, lose: str = "host", time_limit: float | None = None) -> api.CheckResult:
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
        resources: Mapping[str, int] | None = None,
    ) -> api.CapacityResult:
        """Counts how many more instances fit, of a service or of a size like `memory="2G"`."""
        params = without_none(service=service, cpu=cpu, memory=memory, pool=pool, lose=lose)
        params["resource"] = as_pairs(resources or {})
        return self._call("GET", "/v1/capacity", params=params, no_read_timeout=True)

    # Jobs, their filters, and the cluster's settings

    def jobs(
        self,
        *,
        app: str | None = None,
        host: str | None = None,
        state: States = (),
        limit: int | None = None,
    ) -> list[api.JobRow]:
        return self._list("/v1/jobs", limit, app=app, host=host, state=state)

    def job(self, id: str) -> api.JobDetail:
        return self._call("GET", f"/v1/jobs/{check_path_segment(id, 'job')}")

    def cancel(self, id: str, *, dry_run: bool = False) -> api.JobDetail:
        return self._change(dry_run, f"/v1/jobs/{check_path_segment(id, 'job')}/cancel")

    def reprioritise(self, id: str, priority: int | str, *, dry_run: bool = False) -> api.JobDetail:
        path = f"/v1/jobs/{check_path_segment(id, 'job')}/priority"
        return self._change(dry_run, path, json={"priority": priority})

    def filters(self) -> list[api.FilterRow]:
        return self._call("GET", "/v1/filters")

    def add_filter(
        self,
        action: str,
        *,
        when: str = "",
        limit: int = 0,
        priority: int = 0,
        reason: str = "",
        dry_run: bool = False,
    ) -> api.FilterRow:
        """`action` is accept, pause, reject or rate-limit."""
        rule = {"action": action, "when": when, "limit": limit, "priority": priority}
        return self._change(dry_run, "/v1/filters", json=rule | {"reason": reason})

    def remove_filter(self, id: str, *, dry_run: bool = False) -> api.FilterRow:
        return self._change(dry_run, f"/v1/filters/{check_path_segment(id, 'filter')}/remove")

    def init(self, settings: Mapping[str, Any], *, dry_run: bool = False) -> api.SettingsResult:
        """Raises Blocked if the cluster has other settings stored already."""
        return self._change(dry_run, "/v1/settings", json={"settings": settings, "init": True})

    def settings(self) -> api.SettingValues:
        return self._call("GET", "/v1/settings")

    def configure(
        self, settings: Mapping[str, Any], *, dry_run: bool = False
    ) -> api.SettingsResult:
        return self._change(dry_run, "/v1/settings", json={"settings": settings})

    # Grants and quotas

    def grants(self) -> list[api.GrantRow]:
        return self._call("GET", "/v1/grants")

    def set_grant(self, app: str, *, dry_run: bool = False, **parts: Any) -> api.ChangedGrant:
        """Changes the named parts of an app's grant. None lifts a limit, or withdraws a permission.

        The parts are pools, hosts, datastores, networks, shared_domains and privileges, and the
        quota's cpu, memory and instances.
        """
        return self._change(dry_run, _grant_path(app), json=parts)

    def remove_grant(self, app: str, *, dry_run: bool = False) -> api.RemovedGrant:
        return self._change(dry_run, f"{_grant_path(app)}/remove")

    # Schedules

    def schedules(self) -> list[api.ScheduleRow]:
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
        dry_run: bool = False,
    ) -> api.AddedSchedule:
        """`at` is an ISO time, or like +10m."""
        what = without_none(
            name=name, action=action, services=services, app=app, instances=instances
        )
        when = without_none(at=at, cron=cron, timezone=timezone)
        return self._change(dry_run, "/v1/schedules", json=what | when)

    def remove_schedule(self, id: str, *, dry_run: bool = False) -> api.ScheduleRow:
        """`id` is APP.NAME, or only the name for a scheduled rebalance."""
        return self._change(dry_run, f"/v1/schedules/{check_path_segment(id, 'schedule')}/remove")

    # Runs. A run's id is APP.SERVICE.run-N.

    def runs(
        self, *services: str, app: str | None = None, state: States = (), limit: int | None = None
    ) -> list[api.RunRow]:
        """Lists the runs, newest first."""
        return self._list("/v1/runs", limit, service=services, app=app, state=state)

    def get_run(self, id: str) -> api.RunDetail:
        return self._call("GET", f"/v1/runs/{check_path_segment(id, 'run')}")

    def start_run(self, service: str, *, dry_run: bool = False) -> api.RunRow:
        """Starts a run of a batch or scheduled service now."""
        path = f"/v1/services/{check_path_segment(service, 'service')}/runs"
        return self._call("POST", path, json={"dry_run": dry_run})

    def start_one_off(
        self,
        service: str,
        command: Sequence[str] | None = None,
        *,
        dry_run: bool = False,
        **options: Any,
    ) -> api.RunRow:
        """Starts one container with the service's settings. docs/api.md lists the options.

        Unless `detach` is true, it is cancelled a minute after the last `renew_run`.
        """
        path = f"/v1/services/{check_path_segment(service, 'service')}/one-off"
        return self._call(
            "POST", path, json=without_none(command=command, dry_run=dry_run, **options)
        )

    def renew_run(self, id: str, *, dry_run: bool = False) -> api.RunRow:
        path = f"/v1/runs/{check_path_segment(id, 'run')}/renew"
        return self._call("POST", path, json={"dry_run": dry_run})

    def cancel_run(self, id: str, *, dry_run: bool = False) -> api.RunRow:
        path = f"/v1/runs/{check_path_segment(id, 'run')}/cancel"
        return self._call("POST", path, json={"dry_run": dry_run})

    # Secrets. No method returns a secret's value.

    def secrets(self) -> list[api.SecretRow]:
        return self._call("GET", "/v1/secrets")

    def set_secret(
        self, app: str, name: str, value: str | bytes, *, force: bool = False, dry_run: bool = False
    ) -> api.SecretResult:
        return self._change(
            dry_run, _secret_path(app, name), json={**_secret_body(value), "force": force}
        )

    def compare_secret(self, app: str, name: str, value: str | bytes) -> api.SecretComparison:
        path = f"{_secret_path(app, name)}/compare"
        return self._call("POST", path, json=_secret_body(value), is_read=True)

    def remove_secret(self, app: str, name: str, *, dry_run: bool = False) -> api.SecretResult:
        return self._change(dry_run, f"{_secret_path(app, name)}/remove")

    def rekey_secrets(self, *, dry_run: bool = False) -> api.RekeyResult:
        return self._change(dry_run, "/v1/secrets/rekey")

    # Tokens

    def whoami(self) -> api.TokenRow:
        return self._call("GET", "/v1/whoami")

    def tokens(self) -> list[api.TokenRow]:
        return self._call("GET", "/v1/tokens")

    def create_token(
        self,
        name: str,
        role: str,
        *,
        apps: Sequence[str] = (),
        expires: str | None = None,
        dry_run: bool = False,
    ) -> api.CreatedToken:
        """`expires` is a duration like 30d, or an ISO 8601 time."""
        try:
            check_name(name)
        except ValueError as error:
            raise BadInput(str(error)) from None
        body = {"role": role, "apps": apps, "expires": expires}
        return self._change(dry_run, f"/v1/tokens/{name}", json=body)

    def revoke_token(self, name: str, *, dry_run: bool = False) -> api.RevokedToken:
        if "." in name:  # This may be a whole token, which must not appear in a URL or a message.
            raise BadInput("give the token's name, which is the part before its dot")
        return self._change(dry_run, f"/v1/tokens/{check_path_segment(name, 'token')}/revoke")

    # Join tokens and the cluster's CA

    def join_tokens(self) -> list[api.JoinTokenRow]:
        return self._call("GET", "/v1/join-tokens")

    def create_join_token(
        self,
        role: str = "worker",
        *,
        expires: str | None = None,
        host: str | None = None,
        pool: str | None = None,
        dry_run: bool = False,
    ) -> api.CreatedJoinToken:
        """`expires` is a duration or an ISO 8601 time, and is 24h by default."""
        body = without_none(role=role, expires=expires, host=host, pool=pool)
        return self._change(dry_run, "/v1/join-tokens", json=body)

    def revoke_join_token(self, token: str, *, dry_run: bool = False) -> api.JoinTokenRow:
        """Takes the token's id, or its whole text. Only the id is sent."""
        token_id = check_path_segment(join_token_id(token), "join token")
        return self._change(dry_run, f"/v1/join-tokens/{token_id}/revoke")

    def ca_status(self) -> api.CAStatus:
        return self._call("GET", "/v1/ca")

    def rotate_ca(self, *, force: bool = False, dry_run: bool = False) -> api.RotationResult:
        """Starts a rotation. `ca_status` says when it has ended."""
        return self._change(dry_run, "/v1/ca/rotate", json={"force": force})

    # Volumes

    def volumes(self) -> list[api.VolumeRow]:
        return self._call("GET", "/v1/volumes")

    def adopt_volume(
        self,
        name: str,
        *,
        app: str | None = None,
        host: str | None = None,
        index: int | None = None,
        service: str | None = None,
        old: bool = False,
        location: str | None = None,
        dry_run: bool = False,
    ) -> api.VolumesResult:
        selection = without_none(
            name=name, app=app, host=host, index=index, service=service, location=location
        )
        return self._change(dry_run, "/v1/volumes/adopt", json=selection | {"old": old})

    def remove_volume(
        self,
        name: str,
        *,
        app: str | None = None,
        host: str | None = None,
        index: int | None = None,
        service: str | None = None,
        old: bool = False,
        location: str | None = None,
        dry_run: bool = False,
    ) -> api.VolumesResult:
        """Deletes the volumes' data without asking.

        They stay in `volumes()` until they are gone.
        """
        selection = without_none(
            name=name, app=app, host=host, index=index, service=service, location=location
        )
        body = selection | {"old": old, "dry_run": dry_run}
        return self._call("POST", "/v1/volumes/remove", json=body)

    def export_volume(
        self,
        name: str,
        file: IO[bytes],
        *,
        app: str | None = None,
        host: str | None = None,
        index: int | None = None,
        service: str | None = None,
        old: bool = False,
        live: bool = False,
        on_progress: Callable[[int], object] = lambda _: None,
        dry_run: bool = False,
    ) -> api.VolumeArchive:
        """Writes a volume to the file as a tar archive. After an error, discard what it wrote."""
        from serviced_sched.client.volume_archives import export_volume
        from serviced_sched.model.debug import Export

        selection = without_none(name=name, app=app, host=host, index=index, service=service)
        request = Export(**selection, old=old, live=live, dry_run=dry_run)
        return export_volume(self, request, file, on_progress)

    def import_volume(
        self,
        name: str,
        file: IO[bytes],
        *,
        app: str | None = None,
        host: str | None = None,
        index: int | None = None,
        service: str | None = None,
        replace: bool = False,
        live: bool = False,
        folder: str | None = None,
        on_progress: Callable[[int], object] = lambda _: None,
        dry_run: bool = False,
    ) -> api.VolumeArchive:
        """Fills a volume from a tar archive, which may be compressed. It stores all or nothing."""
        from serviced_sched.client.volume_archives import import_volume
        from serviced_sched.model.debug import Import

        selection = without_none(name=name, app=app, host=host, index=index, service=service)
        request = Import(**selection, replace=replace, live=live, folder=folder, dry_run=dry_run)
        return import_volume(self, request, file, on_progress)

    # The cluster network

    def network_paths(
        self, hosts: Iterable[str] = (), *, timeout: float | None = None
    ) -> api.NetworkPaths:
        """Tests the paths between hosts.

        The client's own timeout must exceed three times `timeout`.
        """
        params = without_none(host=list(hosts), timeout=timeout)
        return self._call("GET", "/v1/network/paths", params=params)

    # Backups

    def backup(self, passphrase: str | None = None) -> bytes:
        """Returns the file that `serviced-sched restore` reads.

        With a passphrase, the file is encrypted, and also holds the key to the secrets and the CA.
        """
        body = without_none(passphrase=passphrase) or None
        with self._request(
            "POST" if body else "GET", "/v1/backup", is_read=True, json=body
        ) as response:
            return response.read()

    def _change(self, dry_run: bool, path: str, json: Any = None, **options: Any) -> Answer:  # type: ignore[type-var]
        """Sends a command, or its dry run."""
        if dry_run:
            # Version 0.1.0 ignores the body of a route that needs none, and would make the change.
            if json is None and self.status().get("format", 1) < 2:
                raise Blocked("this dry run needs every agent to be upgraded; nothing was changed")
            json = {**(json or {}), "dry_run": True}
        return self._call("POST", path, json=json, **options)


def _grant_path(app: str) -> str:
    return f"/v1/grants/{app if app == '*' else check_path_segment(app, 'app')}"


def _secret_body(value: str | bytes) -> dict[str, str]:
    return {"value": value} if isinstance(value, str) else {"base64": b64encode(value).decode()}


def _secret_path(app: str, name: str) -> str:
    return f"/v1/secrets/{check_path_segment(app, 'app')}/{check_path_segment(name, 'secret')}"
