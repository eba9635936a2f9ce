"""The keys that encrypt secrets. The first key encrypts, and any of them can decrypt."""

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
_MIN_KEY_LENGTH = 32


def new_key() -> str:
    return token_hex(_KEY_BYTES)


def parse_keys(text: str, where: str) -> tuple[str, ...]:
    """Returns the keys in the text, which are separated by lines or spaces.

    No error message quotes a key.
    """
    keys = tuple(key for line in text.splitlines() for key in line.partition("#")[0].split())
    if not keys or not all(len(k) >= _MIN_KEY_LENGTH and k.isascii() for k in keys):
        raise BadInput(
            f"{where}: a key is a line of at least {_MIN_KEY_LENGTH} random letters and digits; "
            "make one with `serviced-sched secret keygen`"
        )
    return keys


class Keyring:
    """An agent's keys. It raises Blocked, with the fix, for anything that its keys cannot do."""

    def __init__(self, keys: Sequence[str], agent: str) -> None:
        self.agent = agent
        self._ciphers = {
            _derive_key(key, b"id", _ID_BYTES).hex(): AESGCM(
                _derive_key(key, b"cipher", _KEY_BYTES)
            )
            for key in keys
        }

    @property
    def ids(self) -> set[str]:
        return set(self._ciphers)

    @property
    def sealing_id(self) -> str:
        """The id of the key that encrypts new secrets."""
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
        """Decrypts a secret.

        `secret` is the APP.NAME that was asked for. The name in the record is not trusted, since
        the record may have been copied from another name.
        """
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


def _derive_key(key: str, purpose: bytes, length: int) -> bytes:
    return HKDF(SHA256(), length, None, b"serviced-sched secret " + purpose).derive(key.encode())
