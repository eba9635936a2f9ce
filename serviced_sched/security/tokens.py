"""Creates and hashes tokens. The store holds only their hashes."""

import hmac
import secrets
from hashlib import sha256

_RANDOM_BYTES = 24  # too many to guess, so a fast hash with no salt is enough


def new_secret(name: str) -> str:
    """Returns a new token. It starts with its name, so that checking it reads only one record."""
    return f"{name}.{secrets.token_hex(_RANDOM_BYTES)}"


def digest(secret: str) -> str:
    return sha256(secret.encode(errors="surrogateescape")).hexdigest()


def same_secret(presented: str, secret: str) -> bool:
    return bool(secret) and hmac.compare_digest(digest(presented), digest(secret))
