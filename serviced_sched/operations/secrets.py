"""Secrets, as JSON and as requests. Nothing here returns or quotes a value.

`Operations.commit` holds the mirror while it asks for a decision, so a decision may read it.
"""

import hmac
from collections.abc import Iterable, Mapping

from msgspec.structs import replace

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
from serviced_sched.operations.commit import Change
from serviced_sched.operations.listings.views import Json
from serviced_sched.operations.services import Operations
from serviced_sched.security.keyring import Keyring
from serviced_sched.store import layout
from serviced_sched.store.cache import StoreCache

_RESEALED_AT_ONCE = layout.BATCH_BYTES // MAX_SECRET_BYTES


def secrets_report(cache: StoreCache) -> list[Json]:
    with cache.current():
        return _rows(cache.secrets, cache.snapshot, cache.secrets)


def used_secrets_report(snapshot: Snapshot) -> list[Json]:
    """For a snapshot file, which holds only the names that its services use."""
    return _rows(_users(snapshot), snapshot, {})


def store(
    operations: Operations,
    cache: StoreCache,
    keyring: Keyring,
    app: str,
    name: str,
    value: bytes,
    force: bool = False,
) -> Json:
    key = _checked_key(app, name)
    if not value:
        raise BadInput(Problem("is empty; give the secret a value", "value"))
    if len(value) > MAX_SECRET_BYTES:
        raise BadInput(Problem(TOO_LARGE, "value"))
    sealed = keyring.seal(app, name, value)

    def decide(snapshot: Snapshot, now: float) -> Change:
        if not force:
            _check_same_keys(keyring, cache.secrets.values())
        old = cache.secrets.get(key)
        new = replace(sealed, created=old.created if old else now, updated=now)
        outcome = "changed" if old else "created"
        [row] = _rows([key], snapshot, {key: new})
        return Change(row | {"outcome": outcome}, [new], [_event(now, key, outcome)])

    return operations.commit(decide)


def compare(cache: StoreCache, keyring: Keyring, app: str, name: str, value: bytes) -> Json:
    key = _checked_key(app, name)
    with cache.current():
        sealed = cache.secrets.get(key)
    if sealed is None:
        raise NotFound(f"no secret named {key}; `secret list` shows them")
    return {"same": hmac.compare_digest(keyring.open(key, sealed), value)}


def remove(operations: Operations, cache: StoreCache, app: str, name: str) -> Json:
    key = _checked_key(app, name)
    record = layout.key(layout.SECRETS, key)

    def decide(snapshot: Snapshot, now: float) -> Change:
        if record not in cache.versions:  # one that is unreadable can go too
            own = (other for other in cache.secrets if split_key(other)[0] == app)
            hint = did_you_mean(key, own) or "; `secret list` shows them"
            raise NotFound(f"no secret named {key}{hint}")
        [row] = _rows([key], snapshot, cache.secrets)
        if users := row["services"]:
            raise Blocked(
                f"secret {key} is used by {', '.join(users)}; "
                "remove it from their definitions first, or remove them"
            )
        return Change(row | {"outcome": "removed"}, [], [_event(now, key, "removed")], [record])

    return operations.commit(decide)


def rekey(operations: Operations, cache: StoreCache, keyring: Keyring) -> Json:
    """A few in each commit, so any number fit. Cut short, it loses nothing and can be repeated."""
    key_id = keyring.sealing_id

    def decide(_snapshot: Snapshot, now: float) -> Change:
        _check_same_keys(keyring, cache.secrets.values())
        behind = sorted(key for key, old in cache.secrets.items() if old.key_id != key_id)
        records = []
        for key in behind[:_RESEALED_AT_ONCE]:
            old = cache.secrets[key]
            new = keyring.seal(*split_key(key), keyring.open(key, old))
            records.append(replace(new, created=old.created, updated=old.updated))
        events = [_event(now, new.key, f"encrypted with key {key_id}") for new in records]
        return Change({"count": len(records)}, records, events)

    total = 0
    while count := operations.commit(decide)["count"]:
        total += count
    return {"key_id": key_id, "encrypted": total}


def _check_same_keys(keyring: Keyring, stored: Iterable[SealedSecret]) -> None:
    """The message names no secret, as that may be another app's."""
    if lacking := sorted({sealed.key_id for sealed in stored} - keyring.ids):
        raise Blocked(
            f"the stored secrets need key {', '.join(lacking)}, which agent {keyring.agent} "
            "lacks; restart it with the cluster's --secret-key-file. If that key is lost, "
            "set each secret again with --force"
        )


def _checked_key(app: str, name: str) -> str:
    try:
        return service_key(check_name(app), check_name(name))
    except ValueError as error:
        raise BadInput(str(error)) from None


def _event(now: float, key: str, outcome: str) -> Event:
    return Event(now, "secret", f"{key} {outcome}", split_key(key)[0])


def _users(snapshot: Snapshot) -> dict[str, list[str]]:
    """A removed service stays on record while its copies stop, but starts no more."""
    return users_of_secrets(s for s in snapshot.services.values() if s.state != "removed")


def _rows(
    keys: Iterable[str], snapshot: Snapshot, stored: Mapping[str, SealedSecret]
) -> list[Json]:
    users = _users(snapshot)
    rows = []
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
