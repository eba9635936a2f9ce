"""The operations on secrets. No answer or message here contains a secret's value."""

import hmac
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Literal

from msgspec.structs import replace

from serviced_sched.model import api
from serviced_sched.model.errors import BadInput, Blocked, NotFound, Problem, did_you_mean
from serviced_sched.model.events import Event
from serviced_sched.model.names import check_name, service_key, split_key
from serviced_sched.model.secret import MAX_SECRET_BYTES, TOO_LARGE, SealedSecret, users_of_secrets
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.identity.authorities import (
    check_can_sign,
    check_schedulers_share_key,
)
from serviced_sched.operations.operation import Change, ClusterView, CommandRequest, command, query
from serviced_sched.operations.permissions import check_app, check_role
from serviced_sched.security.certificates import reseal
from serviced_sched.security.keyring import Keyring
from serviced_sched.store import layout
from serviced_sched.store.records import AUTHORITIES

_SECRETS_PER_COMMIT = layout.BATCH_BYTES // MAX_SECRET_BYTES


class SecretRequest(CommandRequest, frozen=True):
    app: str
    name: str


class SecretValueRequest(SecretRequest, frozen=True):
    value: bytes

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.app!r}, {self.name!r})"


class SetSecretRequest(SecretValueRequest, frozen=True):
    force: bool = False  # store it even if the agent lacks the key of the other secrets


@query("viewer", per_app=True)
def list_secrets(cluster: ClusterView, _request: None) -> list[api.SecretRow]:
    if not cluster.has_store:  # a snapshot file holds only the names that its services use
        return _secret_rows(_find_users(cluster.snapshot), cluster.snapshot, {})
    with cluster.cache.current() as cache:
        return _secret_rows(cache.secrets, cache.snapshot, cache.secrets)


@command("operator", per_app=True)
def set_secret(cluster: ClusterView, request: SetSecretRequest) -> Change[api.SecretResult]:
    check_app(cluster.token, request.app)
    if request.force:
        check_role(cluster.token, "admin", "storing a secret under another key")
    key, now, stored = _parse_secret_key(request), cluster.now, cluster.cache.secrets
    if not request.value:
        raise BadInput(Problem("is empty; give the secret a value", "value"))
    if len(request.value) > MAX_SECRET_BYTES:
        raise BadInput(Problem(TOO_LARGE, "value"))
    sealed = cluster.keyring.seal(request.app, request.name, request.value)
    if not request.force:
        check_has_keys(cluster.keyring, stored.values())
        check_schedulers_share_key(cluster.cache, cluster.keyring)
    old = stored.get(key)
    new = replace(sealed, created=old.created if old else now, updated=now)
    outcome: Literal["changed", "created"] = "changed" if old else "created"
    [row] = _secret_rows([key], cluster.snapshot, {key: new})
    return Change({**row, "outcome": outcome}, [new], [_secret_event(now, key, outcome)])


@query("operator", per_app=True)
def compare_secret(cluster: ClusterView, request: SecretValueRequest) -> api.SecretComparison:
    check_app(cluster.token, request.app)  # nothing is stored, so no later check would do this
    key = _parse_secret_key(request)
    with cluster.cache.current() as cache:
        sealed = cache.secrets.get(key)
    if sealed is None:
        raise NotFound(f"no secret named {key}; `secret list` shows them")
    return {"same": hmac.compare_digest(cluster.keyring.open(key, sealed), request.value)}


@command("operator", per_app=True)
def remove_secret(cluster: ClusterView, request: SecretRequest) -> Change[api.SecretResult]:
    check_app(cluster.token, request.app)
    key, cache = _parse_secret_key(request), cluster.cache
    record = layout.key(layout.SECRETS, key)
    if record not in cache.versions:  # `versions` also has unreadable secrets, which can be removed
        same_app = (other for other in cache.secrets if split_key(other)[0] == request.app)
        hint = did_you_mean(key, same_app) or "; `secret list` shows them"
        raise NotFound(f"no secret named {key}{hint}")
    [row] = _secret_rows([key], cluster.snapshot, cache.secrets)
    if users := row["services"]:
        raise Blocked(
            f"secret {key} is used by {', '.join(users)}; "
            "remove it from their definitions first, or remove them"
        )
    event = _secret_event(cluster.now, key, "removed")
    return Change({**row, "outcome": "removed"}, [], [event], [record])


@command("admin")
def rekey_secrets(cluster: ClusterView, request: CommandRequest) -> Change[api.RekeyResult]:
    """Encrypts every secret, and the CAs' private keys, again with the current key.

    Each commit holds only a few secrets, so there is no limit to their number. If the command is
    interrupted, it loses nothing and can be repeated.
    """
    change = _rekey_next_batch(cluster, done=0)
    if not request.dry_run:
        return change
    key_id = change.answer["key_id"]
    outdated = sum(each.key_id != key_id for each in cluster.cache.secrets.values())
    return _rekey_authorities(cluster, outdated)


def _rekey_next_batch(cluster: ClusterView, done: int) -> Change[api.RekeyResult]:
    keyring, stored = cluster.keyring, cluster.cache.secrets
    key_id = keyring.sealing_id
    check_has_keys(keyring, stored.values())
    check_schedulers_share_key(cluster.cache, keyring)
    outdated = sorted(key for key, old in stored.items() if old.key_id != key_id)
    records = []
    for key in outdated[:_SECRETS_PER_COMMIT]:
        old = stored[key]
        new = keyring.seal(*split_key(key), keyring.open(key, old))
        records.append(replace(new, created=old.created, updated=old.updated))
    events = [
        _secret_event(cluster.now, new.key, f"encrypted with key {key_id}") for new in records
    ]
    done += len(records)
    next_step = partial(_rekey_next_batch if records else _rekey_authorities, done=done)
    return Change({"key_id": key_id, "encrypted": done}, records, events, next_step=next_step)


def _rekey_authorities(cluster: ClusterView, done: int) -> Change[api.RekeyResult]:
    keyring, records = cluster.keyring, []
    for old in cluster.cache.table(AUTHORITIES).values():
        check_can_sign(keyring, old)
        if (new := reseal(old, keyring)) != old:
            records.append(new)
    events = [
        Event(
            cluster.now, "ca", f"the CA for {each.purpose} encrypted with key {keyring.sealing_id}"
        )
        for each in records
    ]
    return Change({"key_id": keyring.sealing_id, "encrypted": done}, records, events)


def check_has_keys(keyring: Keyring, stored: Iterable[SealedSecret]) -> None:
    """Raises Blocked if the agent lacks a key that the stored secrets need.

    The message names no secret, since the secret may belong to another app.
    """
    if missing := sorted({sealed.key_id for sealed in stored} - keyring.ids):
        raise Blocked(
            f"the stored secrets need key {', '.join(missing)}, which agent {keyring.agent} "
            "lacks; restart it with the cluster's --secret-key-file. If that key is lost, "
            "set each secret again with --force"
        )


def _parse_secret_key(request: SecretRequest) -> str:
    try:
        return service_key(check_name(request.app), check_name(request.name))
    except ValueError as error:
        raise BadInput(str(error)) from None


def _secret_event(now: float, key: str, outcome: str) -> Event:
    return Event(now, "secret", f"{key} {outcome}", split_key(key)[0])


def _find_users(snapshot: Snapshot) -> dict[str, list[str]]:
    """Returns the services that use each secret.

    A removed service does not count: it is stored until its instances stop, but starts no new ones.
    """
    return users_of_secrets(s for s in snapshot.services.values() if s.state != "removed")


def _secret_rows(
    keys: Iterable[str], snapshot: Snapshot, stored: Mapping[str, SealedSecret]
) -> list[api.SecretRow]:
    users = _find_users(snapshot)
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
