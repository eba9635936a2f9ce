"""Reads and writes tokens directly in the store, for authentication and for an agent's start."""

import hmac

from serviced_sched.model.access import ADMIN, Token
from serviced_sched.model.names import check_name
from serviced_sched.security.tokens import digest
from serviced_sched.store import layout, records
from serviced_sched.store.interface import Put, Store


def store_admin_token(store: Store, token: str) -> None:
    """Stores the hash of the schedulers' own token, unless it is already stored."""
    record = store.read([layout.ADMIN_TOKEN]).get(layout.ADMIN_TOKEN)
    data = layout.encode(Token(digest(token)))
    if not record or record.data != data:
        store.commit([Put(layout.ADMIN_TOKEN, data, record.version if record else None)])


def find_token(store: Store, presented: str) -> Token | None:
    """Returns the stored token that matches the presented secret, even if it has expired.

    The schedulers' own token can have any form, so it is always tried too.
    """
    for name in dict.fromkeys((_parse_token_name(presented), ADMIN)):
        key = layout.key(layout.TOKENS, name)
        token = layout.fetch(store, key, Token, records.remedy(key))
        # The name is compared because a record with missing fields looks like the administrator's.
        if (
            token
            and token.name == name
            and hmac.compare_digest(digest(presented).encode(), token.sha256.encode())
        ):
            return token
    return None


def _parse_token_name(presented: str) -> str:
    """Returns the token's name, which is the part of its secret before the dot."""
    name, dot, _ = presented.partition(".")
    try:
        return check_name(name) if dot else ADMIN
    except ValueError:
        return ADMIN
