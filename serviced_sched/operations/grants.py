"""The operations on grants, which say what each app may use."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, get_args

from msgspec.structs import asdict, replace

from serviced_sched.model import api
from serviced_sched.model.access import (
    EVERY_APP,
    Grant,
    Privilege,
    Quota,
    check_app_or_every,
    check_pattern,
    covers,
)
from serviced_sched.model.errors import NotFound, did_you_mean, parsed_field
from serviced_sched.model.events import Event
from serviced_sched.model.names import split_key
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import counted, parse_cpu, parse_size, to_cores
from serviced_sched.operations.operation import Change, ClusterView, CommandRequest, command, query
from serviced_sched.placement.usage.quotas import format_amount
from serviced_sched.planning.quotas import find_excesses, usage_by_app
from serviced_sched.store import layout

_RESTRICTIONS = ("pools", "hosts", "datastores")  # when one of these is unset, it allows everything
_ALLOWANCES = ("networks", "shared_domains")  # when one of these is unset, it allows nothing
_PRIVILEGES = get_args(Privilege)
_MIN_LIKELY_MEMORY = 1024**2  # a smaller quota probably lacks its unit


class GrantRequest(CommandRequest, frozen=True):
    app: str  # or `*`


class SetGrantRequest(GrantRequest, frozen=True):
    parts: Mapping[str, Any]  # only these parts change, and None removes a limit


@query("viewer", per_app=True)
def list_grants(cluster: ClusterView, _request: None) -> list[api.GrantRow]:
    """Returns a row for each grant, and for each app that the grant of `*` applies to."""
    snapshot = cluster.snapshot
    use, apps = usage_by_app(snapshot), sorted({*snapshot.grants, *_apps_with_services(snapshot)})
    return [_grant_row(app, grant, use[app]) for app in apps if (grant := snapshot.grant(app))]


@command("admin")
def set_grant(cluster: ClusterView, request: SetGrantRequest) -> Change[api.ChangedGrant]:
    """Changes some parts of an app's grant. A new grant starts from the grant of `*`."""
    snapshot, app = cluster.snapshot, parsed_field("app", check_app_or_every, request.app)
    parts = {name: _parse_part(name, value) for name, value in request.parts.items()}
    limits = {name: parts.pop(name) for name in Quota.__struct_fields__ if name in parts}
    old = snapshot.grant(app) or Grant(app)
    new = replace(old, app=app, quota=replace(old.quota, **limits), **parts)
    after = snapshot.fork()
    after.grants[app] = new
    warnings = [*_warn_of_unmatched_names(after, app, parts), *_warn_of_violations(after, app)]
    if 0 < (memory := limits.get("memory") or 0) < _MIN_LIKELY_MEMORY:
        warnings.append(f"the quota of memory is {memory} bytes; give it a unit, like 16G")
    answer: api.ChangedGrant = {
        **_grant_row(app, new, usage_by_app(after)[app]),
        "warnings": warnings,
    }
    if new == snapshot.grants.get(app):
        return Change(answer)
    return Change(answer, [new], [_grant_event(app, _describe_grant(new), cluster.now)])


@command("admin")
def remove_grant(cluster: ClusterView, request: GrantRequest) -> Change[api.RemovedGrant]:
    app, after = request.app, cluster.snapshot.fork()
    if not after.grants.pop(app, None):
        hint = did_you_mean(app, cluster.snapshot.grants) or "; `grant list` shows them"
        raise NotFound(f"app {app!r} has no grant of its own{hint}")
    answer: api.RemovedGrant = {
        "app": app,
        "grant": EVERY_APP if after.grant(app) else None,
        "warnings": list(_warn_of_violations(after, app)),
    }
    event = _grant_event(app, "removed", cluster.now)
    return Change(answer, [], [event], [layout.key(layout.GRANTS, app)])


def _grant_event(app: str, message: str, now: float) -> Event:
    return Event(now, "grant", f"app {app}: {message}", "" if app == EVERY_APP else app)


def _parse_part(name: str, value: Any) -> Any:
    if name == "privileges":
        return tuple(
            dict.fromkeys(parsed_field(name, _parse_privilege, each) for each in value or ())
        )
    if name in _ALLOWANCES:
        value = value or ()
    if value is None or name == "instances":
        return value
    if name in (*_RESTRICTIONS, *_ALLOWANCES):
        return tuple(dict.fromkeys(parsed_field(name, check_pattern, each) for each in value))
    return parsed_field(name, parse_cpu if name == "cpu" else parse_size, value)


def _parse_privilege(text: str) -> str:
    if text not in _PRIVILEGES:
        hint = did_you_mean(text, _PRIVILEGES) or f"; choose from {', '.join(_PRIVILEGES)}"
        raise ValueError(f"{text!r} is not a privilege{hint}")
    return text


def _apps_with_services(snapshot: Snapshot) -> set[str]:
    return {service.app for service in snapshot.services.values()}


def _warn_of_unmatched_names(
    snapshot: Snapshot, app: str, parts: Mapping[str, Any]
) -> Iterator[str]:
    """Yields a warning for each name or pattern in the grant that matches nothing.

    That is not an error, since the app, pool, host or datastore may be added later.
    """
    if app != EVERY_APP and app not in (apps := _apps_with_services(snapshot)):
        yield f"app {app} has no services yet{did_you_mean(app, apps)}"
    pools = {*snapshot.pools, *(host.pool for host in snapshot.hosts.values())}
    for kind, names in zip(
        _RESTRICTIONS, (pools, {*snapshot.hosts}, {*snapshot.datastores}), strict=True
    ):
        for pattern in parts.get(kind) or ():
            if not any(covers([pattern], name) for name in names):
                yield f"no {kind.removesuffix('s')} matches {pattern}{did_you_mean(pattern, names)}"


def _warn_of_violations(snapshot: Snapshot, changed_app: str) -> Iterator[str]:
    """Yields a warning for whatever already runs and is no longer allowed.

    It looks only at the apps that the changed grant applies to.
    """
    apps = (
        _apps_with_services(snapshot) - snapshot.grants.keys()
        if changed_app == EVERY_APP
        else {changed_app}
    )
    use, outside = usage_by_app(snapshot), Counter[str]()
    for assignment in snapshot.assignments():
        app, host = split_key(assignment.service)[0], snapshot.hosts.get(assignment.host)
        if host and assignment.is_active and (grant := snapshot.grant(app)):
            outside[app] += not (covers(grant.pools, host.pool) and covers(grant.hosts, host.name))
    for app in sorted(apps):
        if outside[app]:
            yield (
                f"app {app} has {counted(outside[app], 'instance')} on hosts that it is not "
                "granted; nothing is stopped, and `rebalance` moves what it can"
            )
        for _, excess in find_excesses(snapshot, app, use[app]):
            yield f"app {app} has {excess}; nothing is stopped, but it cannot grow"


def _describe_grant(grant: Grant) -> str:
    lists = {kind: getattr(grant, kind) for kind in _RESTRICTIONS}
    parts = [
        f"{kind} {', '.join(patterns) or 'none'}"
        for kind, patterns in lists.items()
        if patterns is not None
    ]
    parts += (
        f"at most {format_amount(r, n)}" for r, n in asdict(grant.quota).items() if n is not None
    )
    parts += (f"allowed {privilege}" for privilege in grant.privileges)
    parts += (f"network {pattern}" for pattern in grant.networks)
    parts += (f"shared domain {pattern}" for pattern in grant.shared_domains)
    return "; ".join(parts) or "no limits"


def _grant_row(app: str, grant: Grant, used: Counter[str]) -> api.GrantRow:
    quota = grant.quota
    use: api.QuotaUse = {
        "cpu": to_cores(used["cpu"]),
        "memory": used["memory"],
        "instances": used["instances"],
    }
    return {
        "app": app,
        "grant": grant.app,
        "pools": None if grant.pools is None else list(grant.pools),
        "hosts": None if grant.hosts is None else list(grant.hosts),
        "datastores": None if grant.datastores is None else list(grant.datastores),
        "privileges": list(grant.privileges),
        "networks": list(grant.networks),
        "shared_domains": list(grant.shared_domains),
        "quota": {
            "cpu": None if quota.cpu is None else to_cores(quota.cpu),
            "memory": quota.memory,
            "instances": quota.instances,
        },
        "used": None if app == EVERY_APP else use,
    }
