"""The administrator's token. Schedulers store its hash, so that workers can check it too."""

import hmac
from hashlib import sha256

from serviced_sched.model.membership import Token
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
    record = store.read([layout.ADMIN_TOKEN]).get(layout.ADMIN_TOKEN)
    if not record:
        return False
    return hmac.compare_digest(_digest(presented), layout.decode(record.data, Token).sha256)


def _digest(secret: str) -> str:
    return sha256(secret.encode(errors="surrogateescape")).hexdigest()
