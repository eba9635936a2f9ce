"""Tokens. The store holds only their hashes, and any agent can check one against it."""

import hmac
import secrets
from hashlib import sha256

from serviced_sched.model.access import ADMIN, Token
from serviced_sched.model.names import check_name
from serviced_sched.store import layout, quarantine
from serviced_sched.store.interface import Put, Store

_RANDOM_BYTES = 24  # too many to guess, so a fast hash with no salt will do


def new_secret(name: str) -> str:
    """It starts with its name, so that checking it reads one record."""
    return f"{name}.{secrets.token_hex(_RANDOM_BYTES)}"


def digest(secret: str) -> str:
    return sha256(secret.encode(errors="surrogateescape")).hexdigest()


def same_secret(presented: str, secret: str) -> bool:
    return bool(secret) and hmac.compare_digest(digest(presented), digest(secret))


def publish_token(store: Store, token: str) -> None:
    record = store.read([layout.ADMIN_TOKEN]).get(layout.ADMIN_TOKEN)
    data = layout.encode(Token(digest(token)))
    if not record or record.data != data:
        store.commit([Put(layout.ADMIN_TOKEN, data, record.version if record else None)])


def stored_token(store: Store, presented: str) -> Token | None:
    """Expired or not. The schedulers' own token may have any form, so it is always tried."""
    for name in dict.fromkeys((_name_in(presented), ADMIN)):
        key = layout.key(layout.TOKENS, name)
        token = layout.fetch(store, key, Token, quarantine.remedy(key))
        # A record that has lost its fields would otherwise pass for the administrator's.
        if (
            token
            and token.name == name
            and hmac.compare_digest(digest(presented).encode(), token.sha256.encode())
        ):
            return token
    return None


def _name_in(presented: str) -> str:
    name, dot, _ = presented.partition(".")
    try:
        return check_name(name) if dot else ADMIN
    except ValueError:
        return ADMIN
