"""The operations on secrets. Nothing here returns or quotes a value."""

import hmac
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Literal

from msgspec.structs import replace

from serviced_sched.model import api
from serviced_sched.model.errors import BadInput, Blocked, NotFound, Problem, did_you_mean
from serviced_sched.model.events import Event
from serviced_sched.model.names import check_name, service_key, split_key
from serviced_sched.model.secret import (
    MAX_SECRET_BYTES,
    TOO_LARGE,
    SealedSecret,
    users_of_secrets,
)
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.operation import (
    Change,
    ClusterView,
    CommandRequest,
    command,
    query,
)
from serviced_sched.operations.permissions import check_app, check_role
from serviced_sched.security.keyring import Keyring
from serviced_sched.store import layout

_RESEALED_AT_ONCE = layout.BATCH_BYTES // MAX_SECRET_BYTES


class SecretRequest(CommandRequest, frozen=True):
    app: str
    name: str


class SecretValueRequest(SecretRequest, frozen=True):
    value: bytes

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.app!r}, {self.name!r})"


class SetSecretRequest(SecretValueRequest, frozen=True):
    force: bool = False  # even if the agent lacks the key of the stored secrets


@query("viewer", per_app=True)
def list_secrets(cluster: ClusterView, _request: None) -> list[api.SecretRow]:
    if not cluster.has_store:  # a snapshot file holds only the names that its services use
        return _rows(_users(cluster.snapshot), cluster.snapshot, {})
    with cluster.cache.current() as cache:
        return _rows(cache.secrets, cache.snapshot, cache.secrets)


@command("operator", per_app=True)
def set_secret(cluster: ClusterView, request: SetSecretRequest) -> Change[api.SecretResult]:
    check_app(cluster.token, request.app)
    if request.force:
        check_role(cluster.token, "admin", "storing a secret under another key")
    key, now, stored = _checked_key(request), cluster.now, cluster.cache.secrets
    if not request.value:
        raise BadInput(Problem("is empty; give the secret a value", "value"))
    if len(request.value) > MAX_SECRET_BYTES:
        raise BadInput(Problem(TOO_LARGE, "value"))
    sealed = cluster.keyring.seal(request.app, request.name, request.value)
    if not request.force:
        _check_same_keys(cluster.keyring, stored.values())
    old = stored.get(key)
    new = replace(sealed, created=old.created if old else now, updated=now)
    outcome: Literal["changed", "created"] = "changed" if old else "created"
    [row] = _rows([key], cluster.snapshot, {key: new})
    return Change({**row, "outcome": outcome}, [new], [_event(now, key, outcome)])


@query("operator", per_app=True)
def compare_secret(cluster: ClusterView, request: SecretValueRequest) -> api.SecretComparison:
    check_app(cluster.token, request.app)  # nothing is stored, so no later check would do this
    key = _checked_key(request)
    with cluster.cache.current() as cache:
        sealed = cache.secrets.get(key)
    if sealed is None:
        raise NotFound(f"no secret named {key}; `secret list` shows them")
    return {"same": hmac.compare_digest(cluster.keyring.open(key, sealed), request.value)}


@command("operator", per_app=True)
def remove_secret(cluster: ClusterView, request: SecretRequest) -> Change[api.SecretResult]:
    check_app(cluster.token, request.app)
    key, cache = _checked_key(request), cluster.cache
    record = layout.key(layout.SECRETS, key)
    if record not in cache.versions:  # one that is unreadable can go too
        own = (other for other in cache.secrets if split_key(other)[0] == request.app)
        hint = did_you_mean(key, own) or "; `secret list` shows them"
        raise NotFound(f"no secret named {key}{hint}")
    [row] = _rows([key], cluster.snapshot, cache.secrets)
    if users := row["services"]:
        raise Blocked(
            f"secret {key} is used by {', '.join(users)}; "
            "remove it from their definitions first, or remove them"
        )
    event = _event(cluster.now, key, "removed")
    return Change({**row, "outcome": "removed"}, [], [event], [record])


@command("admin")
def rekey_secrets(cluster: ClusterView, _request: CommandRequest) -> Change[api.RekeyResult]:
    """Encrypts a few secrets in each commit, so that any number fit.

    If it is interrupted, it loses nothing and can be repeated.
    """
    return _rekey_some(cluster, done=0)


def _rekey_some(cluster: ClusterView, done: int) -> Change[api.RekeyResult]:
    keyring, stored = cluster.keyring, cluster.cache.secrets
    key_id = keyring.sealing_id
    _check_same_keys(keyring, stored.values())
    behind = sorted(key for key, old in stored.items() if old.key_id != key_id)
    records = []
    for key in behind[:_RESEALED_AT_ONCE]:
        old = stored[key]
        new = keyring.seal(*split_key(key), keyring.open(key, old))
        records.append(replace(new, created=old.created, updated=old.updated))
    events = [_event(cluster.now, new.key, f"encrypted with key {key_id}") for new in records]
    done += len(records)
    rest = partial(_rekey_some, done=done) if records else None
    return Change({"key_id": key_id, "encrypted": done}, records, events, next_step=rest)


def _check_same_keys(keyring: Keyring, stored: Iterable[SealedSecret]) -> None:
    """The message names no secret, as that may be another app's."""
    if lacking := sorted({sealed.key_id for sealed in stored} - keyring.ids):
        raise Blocked(
            f"the stored secrets need key {', '.join(lacking)}, which agent {keyring.agent} "
            "lacks; restart it with the cluster's --secret-key-file. If that key is lost, "
            "set each secret again with --force"
        )


def _checked_key(request: SecretRequest) -> str:
    try:
        return service_key(check_name(request.app), check_name(request.name))
    except ValueError as error:
        raise BadInput(str(error)) from None


def _event(now: float, key: str, outcome: str) -> Event:
    return Event(now, "secret", f"{key} {outcome}", split_key(key)[0])


def _users(snapshot: Snapshot) -> dict[str, list[str]]:
    """A removed service stays on record while its copies stop, but starts no more."""
    return users_of_secrets(s for s in snapshot.services.values() if s.state != "removed")


def _rows(
    keys: Iterable[str], snapshot: Snapshot, stored: Mapping[str, SealedSecret]
) -> list[api.SecretRow]:
    users = _users(snapshot)
    rows: list[api.SecretRow] = []
    for key in sorted(keys):
        (app, name), sealed = split_key(key), stored.get(key)
        rows.append(
            {
                "app": app,
                "name": name,
                "created": sealed.created if sealed else None,
                "updated": sealed.updated if sealed else None,
                "key_id": sealed.key_id if sealed else None,
                "services": users.get(key, []),
            }
        )
    return rows
