"""The administrator's token. Schedulers store its hash, so that workers can check it too."""

import hmac
from hashlib import sha256

from serviced_sched.model.access import Token
from serviced_sched.store import layout
from serviced_sched.store.interface import Put, Store


def same_secret(presented: str, secret: str) -> bool:
    return bool(secret) and hmac.compare_digest(_digest(presented), _digest(secret))


def publish_token(store: Store, token: str) -> None:
    record = store.read([layout.ADMIN_TOKEN]).get(layout.ADMIN_TOKEN)
    data = layout.encode(Token(_digest(token)))
    if not record or record.data != data:
        store.commit([Put(layout.ADMIN_TOKEN, data, record.version if record else None)])


def is_published_token(store: Store, presented: str) -> bool:
    token = layout.fetch(store, layout.ADMIN_TOKEN, Token, "restart a scheduler to rewrite it")
    return token is not None and hmac.compare_digest(
        _digest(presented).encode(), token.sha256.encode()
    )


def _digest(secret: str) -> str:
    return sha256(secret.encode(errors="surrogateescape")).hexdigest()
