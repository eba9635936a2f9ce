"""The keys that seal secrets. The first seals, and any opens."""

import os
from base64 import b64decode, b64encode
from collections.abc import Sequence
from secrets import token_hex

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from serviced_sched.model.errors import BadInput, Blocked
from serviced_sched.model.names import service_key
from serviced_sched.model.secret import SealedSecret

_KEY_BYTES = 32
_ID_BYTES = 4
_NONCE_BYTES = 12
_LEAST_KEY_LENGTH = 32


def new_key() -> str:
    return token_hex(_KEY_BYTES)


def parse_keys(text: str, where: str) -> tuple[str, ...]:
    """One on each line, or with spaces between. No message quotes one."""
    keys = tuple(key for line in text.splitlines() for key in line.partition("#")[0].split())
    if not keys or not all(len(k) >= _LEAST_KEY_LENGTH and k.isascii() for k in keys):
        raise BadInput(
            f"{where}: a key is a line of at least {_LEAST_KEY_LENGTH} random letters and digits; "
            "make one with `serviced-sched secret keygen`"
        )
    return keys


class Keyring:
    """Raises Blocked, with the fix, for whatever its keys cannot do."""

    def __init__(self, keys: Sequence[str], agent: str) -> None:
        self.agent = agent
        self._ciphers = {
            _derived(key, b"id", _ID_BYTES).hex(): AESGCM(_derived(key, b"cipher", _KEY_BYTES))
            for key in keys
        }

    @property
    def ids(self) -> set[str]:
        return set(self._ciphers)

    @property
    def sealing_id(self) -> str:
        if not self._ciphers:
            raise Blocked(
                f"agent {self.agent} has no key for secrets; start every agent with the same "
                "--secret-key-file (`serviced-sched secret keygen` makes a key)"
            )
        return next(iter(self._ciphers))

    def seal(self, app: str, name: str, value: bytes) -> SealedSecret:
        key_id, nonce = self.sealing_id, os.urandom(_NONCE_BYTES)
        sealed = self._ciphers[key_id].encrypt(nonce, value, service_key(app, name).encode())
        return SealedSecret(app, name, b64encode(nonce + sealed).decode(), key_id)

    def open(self, secret: str, sealed: SealedSecret) -> bytes:
        """`secret` is the APP.NAME that was asked for, since a record can claim any."""
        if sealed.key_id not in self._ciphers:
            held = "another key" if self._ciphers else "no key"
            raise Blocked(
                f"secret {secret} needs key {sealed.key_id}, and agent {self.agent} has {held}; "
                "restart it with the cluster's --secret-key-file"
            )
        try:
            data = b64decode(sealed.ciphertext)
            nonce, rest = data[:_NONCE_BYTES], data[_NONCE_BYTES:]
            return self._ciphers[sealed.key_id].decrypt(nonce, rest, secret.encode())
        except (InvalidTag, ValueError):
            raise Blocked(
                f"secret {secret} is damaged, or was copied from another name; "
                f"run `secret set {secret}`"
            ) from None


def _derived(key: str, purpose: bytes, length: int) -> bytes:
    return HKDF(SHA256(), length, None, b"serviced-sched secret " + purpose).derive(key.encode())
