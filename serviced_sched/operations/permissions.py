"""What a token may store. It is judged by the records, whichever command made them.

A kind of record that is not named here is the administrator's.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import get_args

from serviced_sched.model.access import ADMIN, Token, TokenRole, covers, privileges_of
from serviced_sched.model.action import Proposal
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
from serviced_sched.model.storage import Datastore, VolumeRequest
from serviced_sched.operations.edits import Edit
from serviced_sched.placement.rules.affinity import target_of
from serviced_sched.store import layout
from serviced_sched.store.transactions import Record, key_of

_ROLES = get_args(TokenRole)  # each may do all that those before it may


def check_unexpired(token: Token, now: float) -> None:
    if token.expires is not None and now >= token.expires:
        when = datetime.fromtimestamp(token.expires, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
        raise Denied(f"token {token.name} expired at {when}; ask an administrator for another")


def check_current(token: Token, stored: Mapping[str, Token], now: float) -> None:
    if token.name != ADMIN and stored.get(token.name) != token:
        raise Denied(f"token {token.name} has been revoked; ask an administrator for another")
    check_unexpired(token, now)


def check_role(token: Token, role: TokenRole, subject: str = "this") -> None:
    if _ROLES.index(token.role) < _ROLES.index(role):
        raise Forbidden(f"{subject} needs the role {role}, and token {token.name} has {token.role}")


def check_unlimited(token: Token, subject: str) -> None:
    if token.apps:
        raise Forbidden(f"{subject} needs a token with no app limit, and {limit_of(token)}")


def check_app(token: Token, app: str | None, subject: str = "this") -> None:
    """The answer is the same whether or not the app exists."""
    if not token.covers(app):
        hint = f"; what names no `app` is in app {DEFAULT_APP}" * (app == DEFAULT_APP)
        raise Forbidden(f"{limit_of(token)}, and {subject} lies outside that{hint}")


def limit_of(token: Token) -> str:
    noun = "apps" if len(token.apps) > 1 else "app"
    return f"token {token.name} is limited to {noun} {', '.join(token.apps)}"


def app_of(job: Job) -> str | None:
    return split_key(job.service)[0] or None


def check_reach(token: Token, snapshot: Snapshot, definitions: Definitions, prune: bool) -> None:
    """Before definitions are compared with the cluster, which would tell of other apps."""
    if not token.apps:
        return
    for app in (*(definitions.apps if prune else ()), *(s.app for s in definitions.services)):
        check_app(token, app, "an `app` of the definitions")
    for service in definitions.services:
        _check_bonds(token, service, _live(snapshot, service.key))


def check_writes(
    token: Token, snapshot: Snapshot, records: Sequence[Record], deletions: Sequence[str]
) -> None:
    if records or deletions:
        check_role(token, "operator")
    if refusals := list(_refusals(token, snapshot, records)):
        raise Forbidden("\n".join(refusals))
    for key in deletions:
        _check_deletion(token, snapshot, key)


def foreseen(token: Token, snapshot: Snapshot, edits: Iterable[Edit]) -> list[str]:
    """A preview's warnings. A viewer is told what an operator of the same apps would be."""
    changed = (edit.after for edit in edits if edit.outcome != "unchanged")
    return [f"this would be refused: {why}" for why in _refusals(token, snapshot, changed)]


def _refusals(token: Token, snapshot: Snapshot, records: Iterable[Record]) -> Iterator[str]:
    for record in records if token.role != "admin" else ():
        try:
            _check_record(token, snapshot, record)
        except Forbidden as refusal:
            yield str(refusal)


def _check_record(token: Token, snapshot: Snapshot, record: Record) -> None:
    match record:
        case Service():
            before = _live(snapshot, record.key)
            _check_bonds(token, record, before)
            if record.state != "removed":
                _check_privileges(snapshot, record, before)
                _check_networks(token, snapshot, record, before)
                if record.priority > max(0, before.priority if before else 0):
                    check_unlimited(token, f"raising {record.key}'s priority above 0")
        case Job():
            _check_job(token, snapshot, record)
        case SealedSecret() | Schedule():
            check_app(token, record.app)
        case Cordon(removed=False) | Proposal() | HostRulings():
            check_app(token, None)
        case VolumeRequest(action="remove"):
            for _, volume in record.volumes:
                check_app(token, volume.app)
        case Pool() if record == snapshot.pool(record.name):
            pass  # it only spells out the defaults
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
        check_unlimited(token, "putting a job ahead of those of normal priority")
    for dependency in () if before else job.after:
        check_app(token, app_of(snapshot.jobs[dependency.job]))


def _check_bonds(token: Token, service: Service, before: Service | None) -> None:
    """A term binds the service that it names too. Those that are stored already may stay."""
    check_app(token, service.app)
    kept = _terms(before) if before else set()
    for _, term in _terms(service) - kept:
        if term.tag:
            check_unlimited(token, f"{service.key}: a tag can match any app, so a term with one")
        elif not token.covers(split_key(target_of(service, term))[0]):
            check_unlimited(token, f"{service.key}: a term that names another app's service")


def _check_privileges(snapshot: Snapshot, service: Service, before: Service | None) -> None:
    if before and before.task == service.task:
        return
    if lacking := _ungranted(snapshot, service):
        raise Forbidden(
            f"{service.key} needs {lacking}, which gives root on a host; have an administrator "
            f"apply it, or grant that to app {service.app}"
        )
    # Whoever writes the files that a privileged service reads may as well have its privileges.
    if written := _volumes(service, written=True):
        for other in snapshot.services.values():
            if other.app == service.app and other.key != service.key:
                shared = written & _volumes(other)
                if shared and (lacking := _ungranted(snapshot, other)):
                    raise Forbidden(
                        f"{service.key} would write volume {min(shared)} of {other.key}, which has "
                        f"{lacking}; mount it read-only, or have an administrator apply it"
                    )


def _check_networks(
    token: Token, snapshot: Snapshot, service: Service, before: Service | None
) -> None:
    """As with privileges, whoever changes what a service runs gets what the service can reach."""
    if not token.apps or (before and before.task == service.task):
        return
    grant = snapshot.grant(service.app)
    names = (use.shared_name for use in service.task.networks if use.owner != service.app)
    if lacking := [n for n in names if n and not covers(grant.networks if grant else (), n)]:
        raise Forbidden(
            f"{service.key} would share network {', '.join(lacking)} with other apps, and "
            f"{limit_of(token)}; have an administrator apply it, or grant that with "
            f"`grant set {service.app} --network {lacking[0]}`"
        )


def _ungranted(snapshot: Snapshot, service: Service) -> str:
    grant = snapshot.grant(service.app)
    granted = grant.privileges if grant else ()
    return ", ".join(each for each in privileges_of(service.task) if each not in granted)


def _volumes(service: Service, *, written: bool = False) -> set[str]:
    """The named ones, which an app's services share."""
    named = (v for v in service.task.volumes if v.type == "volume" and not v.size)
    return {volume.source for volume in named if not (written and volume.read_only)}


def _terms(service: Service) -> set[tuple[bool, Affinity]]:
    return {(True, t) for t in service.affinity} | {(False, t) for t in service.anti_affinity}


def _live(snapshot: Snapshot, key: str) -> Service | None:
    service = snapshot.services.get(key)
    return service if service and service.state != "removed" else None
