"""Checks what a token may do and store.

The checks look at the records to be stored, whichever command made them. Only an administrator may
store a kind of record that is not named here.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import get_args

from msgspec.structs import replace

from serviced_sched.model.access import ADMIN, Privilege, Token, TokenRole, covers, privileges_of
from serviced_sched.model.action import Proposal
from serviced_sched.model.app_history import AppHistory
from serviced_sched.model.artifacts import Artifact
from serviced_sched.model.brake import HostRulings
from serviced_sched.model.definitions import Definitions, kind_of
from serviced_sched.model.errors import Denied, Forbidden
from serviced_sched.model.host import Cordon, Pool
from serviced_sched.model.job import Job
from serviced_sched.model.names import DEFAULT_APP, split_key
from serviced_sched.model.schedule import Schedule
from serviced_sched.model.secret import SealedSecret
from serviced_sched.model.service import Affinity, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.storage import Datastore, VolumeId, VolumeRequest
from serviced_sched.model.task import Task
from serviced_sched.operations.edits import Edit
from serviced_sched.placement.rules.affinity import target_of
from serviced_sched.store import layout
from serviced_sched.store.transactions import Record, key_of

_ROLES = get_args(TokenRole)  # each role may do everything that the earlier roles may


def check_unexpired(token: Token, now: float) -> None:
    if token.expires is not None and now >= token.expires:
        when = datetime.fromtimestamp(token.expires, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
        raise Denied(f"token {token.name} expired at {when}; ask an administrator for another")


def check_still_valid(token: Token, stored: Mapping[str, Token], now: float) -> None:
    if token.name != ADMIN and stored.get(token.name) != token:
        raise Denied(f"token {token.name} has been revoked; ask an administrator for another")
    check_unexpired(token, now)


def check_role(token: Token, role: TokenRole, subject: str = "this") -> None:
    if _ROLES.index(token.role) < _ROLES.index(role):
        raise Forbidden(f"{subject} needs the role {role}, and token {token.name} has {token.role}")


def check_no_app_limit(token: Token, subject: str) -> None:
    if token.apps:
        raise Forbidden(
            f"{subject} needs a token with no app limit, and {describe_app_limit(token)}"
        )


def check_app(token: Token, app: str | None, subject: str = "this") -> None:
    """Raises Forbidden unless the token covers the app. None stands for the whole cluster.

    The refusal is the same whether or not the app exists.
    """
    if not token.covers(app):
        hint = f"; anything with no `app` is in app {DEFAULT_APP}" if app == DEFAULT_APP else ""
        raise Forbidden(f"{describe_app_limit(token)}, and {subject} is outside that limit{hint}")


def describe_app_limit(token: Token) -> str:
    noun = "apps" if len(token.apps) > 1 else "app"
    return f"token {token.name} is limited to {noun} {', '.join(token.apps)}"


def app_of(job: Job) -> str | None:
    return split_key(job.service)[0] or None


def check_definitions(
    token: Token, snapshot: Snapshot, definitions: Definitions, prune: bool
) -> None:
    """Refuses definitions that concern apps outside the token's limit.

    Call it before the definitions are compared with the cluster, since that comparison could reveal
    other apps.
    """
    if not token.apps:
        return
    pruned_apps = definitions.apps if prune else ()
    for app in (*pruned_apps, *(service.app for service in definitions.services)):
        check_app(token, app, "an `app` of the definitions")
    for service in definitions.services:
        _check_app_and_affinity(token, service, _find_live_service(snapshot, service.key))


def check_writes(
    token: Token, snapshot: Snapshot, records: Sequence[Record], deletions: Sequence[str]
) -> None:
    if records or deletions:
        check_role(token, "operator")
    if refusals := list(_find_refusals(token, snapshot, records)):
        raise Forbidden("\n".join(refusals))
    for key in deletions:
        _check_deletion(token, snapshot, key)


def check_may_enter(token: Token, snapshot: Snapshot, service: Service, task: Task | None) -> None:
    """Refuses to let a token into a container of a task that it could not have stored."""
    if token.role == "admin":
        return
    if task is None:
        check_role(token, "admin", f"entering a container of {service.key} of an unknown version")
        return
    running = replace(service, task=task)
    try:
        _check_privileges(snapshot, running, None)
        _check_networks(token, snapshot, running, None)
    except Forbidden as refusal:
        raise Forbidden(
            f"token {token.name} may enter only what it could apply itself, and {refusal}"
        ) from None


def check_may_open(
    token: Token, snapshot: Snapshot, volume: VolumeId, services: Iterable[Service]
) -> None:
    """Refuses a volume's files to a token that could not have stored the services that mount it."""
    needed = {privilege for service in services for privilege in privileges_of(service.task)}
    if volume.kind == "docker":
        needed.add("host-mounts")
    if missing := [p for p in sorted(needed) if not has_privilege(token, snapshot, volume.app, p)]:
        raise Forbidden(
            f"{volume} is mounted with {', '.join(missing)}, which gives root on a host; have an "
            f"administrator do this, or grant that to app {volume.app}"
        )


def has_privilege(token: Token, snapshot: Snapshot, app: str, privilege: Privilege) -> bool:
    grant = snapshot.grant(app)
    return token.role == "admin" or (grant is not None and privilege in grant.privileges)


def predict_refusals(token: Token, snapshot: Snapshot, edits: Iterable[Edit]) -> list[str]:
    """Returns a preview's warnings about the edits that the token would not be allowed to store.

    A viewer gets the warnings that an operator of the same apps would get.
    """
    changed = (edit.after for edit in edits if edit.outcome != "unchanged")
    return [f"this would be refused: {why}" for why in _find_refusals(token, snapshot, changed)]


def _find_refusals(token: Token, snapshot: Snapshot, records: Iterable[Record]) -> Iterator[str]:
    if token.role == "admin":
        return
    for record in records:
        try:
            _check_record(token, snapshot, record)
        except Forbidden as refusal:
            yield str(refusal)


def _check_record(token: Token, snapshot: Snapshot, record: Record) -> None:
    match record:
        case Service():
            before = _find_live_service(snapshot, record.key)
            # A batch run does what its service was already allowed to. A one-off run may not.
            is_new_work = record.is_one_off or not record.run
            source = before or _find_live_service(snapshot, record.parent)
            _check_app_and_affinity(token, record, source)
            if record.state != "removed":
                if is_new_work:
                    _check_privileges(snapshot, record, before)
                    _check_networks(token, snapshot, record, before)
                if _query_of(record) not in ("", _query_of(before)):
                    subject = f"{record.key}: a Prometheus query can read any app's metrics, so it"
                    check_no_app_limit(token, subject)
                if record.priority > max(0, source.priority if source else 0):
                    check_no_app_limit(token, f"raising {record.key}'s priority above 0")
        case Job():
            _check_job(token, snapshot, record)
        case AppHistory() | Artifact() | SealedSecret() | Schedule():
            check_app(token, record.app)
        case Cordon(removed=False) | Proposal() | HostRulings() | VolumeRequest(action="recheck"):
            check_app(token, None)
        case VolumeRequest(action="remove" | "create"):
            for _, volume in record.volumes:
                check_app(token, volume.app)
        case Pool() if record == snapshot.pool(record.name):
            pass  # The record changes nothing: it only states the defaults.
        case Pool() | Datastore():
            raise Forbidden(
                f"changing {kind_of(record)} {record.name} needs the role admin, and token "
                f"{token.name} has {token.role}; leave it out of the file"
            )
        case _:
            check_role(token, "admin", f"changing {key_of(record)}")


def _check_deletion(token: Token, snapshot: Snapshot, key: str) -> None:
    folder, _, name = key.partition("/")
    if folder == layout.SECRETS:
        check_app(token, split_key(name)[0])
    elif folder == layout.SCHEDULES and name in snapshot.schedules:
        check_app(token, snapshot.schedules[name].app)
    elif folder == layout.CORDONS or key == layout.RESTORED:
        check_app(token, None)
    else:
        check_role(token, "admin", f"removing {key}")


def _check_job(token: Token, snapshot: Snapshot, job: Job) -> None:
    check_app(token, app_of(job))
    before = snapshot.jobs.get(job.id)
    if job.priority < min(0, before.priority if before else 0):
        check_no_app_limit(token, "putting a job ahead of those of normal priority")
    if not before:
        for dependency in job.after:
            check_app(token, app_of(snapshot.jobs[dependency.job]))


def _check_app_and_affinity(token: Token, service: Service, before: Service | None) -> None:
    """Checks the service's app, and its new affinity and anti-affinity terms.

    Such a term also restricts the service that it names, so it must not reach another app. Terms
    that are already stored may stay.
    """
    check_app(token, service.app)
    stored = _affinity_terms(before) if before else set()
    for _, term in _affinity_terms(service) - stored:
        if term.tag:
            check_no_app_limit(
                token, f"{service.key}: a tag can match any app, so an affinity term with a tag"
            )
        elif not token.covers(split_key(target_of(service, term))[0]):
            check_no_app_limit(
                token, f"{service.key}: an affinity term that names another app's service"
            )


def _query_of(service: Service | None) -> str:
    return service.autoscale.query if service and service.autoscale else ""


def _check_privileges(snapshot: Snapshot, service: Service, before: Service | None) -> None:
    if before and _runs_the_same(before, service):
        return
    if missing := _format_missing_privileges(snapshot, service):
        raise Forbidden(
            f"{service.key} needs {missing}, which gives root on a host; have an administrator "
            f"apply it, or grant that to app {service.app}"
        )
    # A service that writes the files of a privileged service could gain its privileges.
    if written := _named_volumes(service, written=True):
        for other in snapshot.services.values():
            if other.app == service.app and other.key != service.key:
                shared = written & _named_volumes(other)
                if shared and (missing := _format_missing_privileges(snapshot, other)):
                    raise Forbidden(
                        f"{service.key} would write volume {min(shared)} of {other.key}, which has "
                        f"{missing}; mount it read-only, or have an administrator apply it"
                    )


def _check_networks(
    token: Token, snapshot: Snapshot, service: Service, before: Service | None
) -> None:
    """Refuses a change to a service on a shared network that its app is not granted.

    As with privileges, whoever changes what a service runs gains access to all that it can reach.
    """
    if not token.apps or (before and _runs_the_same(before, service)):
        return
    grant = snapshot.grant(service.app)
    names = (use.shared_name for use in service.task.networks if use.owner != service.app)
    if missing := [n for n in names if n and not covers(grant.networks if grant else (), n)]:
        raise Forbidden(
            f"{service.key} would share network {', '.join(missing)} with other apps, and "
            f"{describe_app_limit(token)}; have an administrator apply it, or grant that with "
            f"`grant set {service.app} --network {missing[0]}`"
        )


def _runs_the_same(before: Service, after: Service) -> bool:
    """Actions count, since someone with more rights may run them in the service's containers."""
    return before.task == after.task and before.actions == after.actions


def _format_missing_privileges(snapshot: Snapshot, service: Service) -> str:
    grant = snapshot.grant(service.app)
    granted = grant.privileges if grant else ()
    return ", ".join(each for each in privileges_of(service.task) if each not in granted)


def _named_volumes(service: Service, *, written: bool = False) -> set[str]:
    """Returns the service's named volumes, which the services of one app share."""
    named = (v for v in service.task.volumes if v.type == "volume" and not v.size)
    return {volume.source for volume in named if not (written and volume.read_only)}


def _affinity_terms(service: Service) -> set[tuple[bool, Affinity]]:
    """Returns the service's terms, each with True for affinity or False for anti-affinity."""
    return {(True, t) for t in service.affinity} | {(False, t) for t in service.anti_affinity}


def _find_live_service(snapshot: Snapshot, key: str) -> Service | None:
    service = snapshot.services.get(key)
    return service if service and service.state != "removed" else None
