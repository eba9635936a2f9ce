"""Encrypts data with a passphrase: scrypt makes the key, and AES-256-GCM encrypts."""

import hashlib
import os
import unicodedata
from typing import Annotated, Literal

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from serviced_sched.model.errors import BadInput

# Whoever has the file can guess without limit.
MIN_LENGTH = 12

_KEY_BYTES, _SALT_BYTES, _NONCE_BYTES = 32, 16, 12
_MAX_MEMORY = 260 * 1024**2


class WrongPassphrase(Exception):
    """The passphrase is wrong, or the data was altered. The cipher cannot tell which."""


class Encryption(msgspec.Struct, frozen=True):
    """The public parameters. Their bounds limit what a hostile file can cost to 256 MiB."""

    method: Literal["scrypt+aes-256-gcm"]
    log2_n: Annotated[int, msgspec.Meta(ge=10, le=18)]
    r: Literal[8]
    p: Annotated[int, msgspec.Meta(ge=1, le=4)]
    salt: Annotated[bytes, msgspec.Meta(min_length=_SALT_BYTES, max_length=_SALT_BYTES)]
    nonce: Annotated[bytes, msgspec.Meta(min_length=_NONCE_BYTES, max_length=_NONCE_BYTES)]

    def encrypt(self, passphrase: str, data: bytes, context: bytes) -> bytes:
        """`context` stays readable, but cannot be altered unnoticed."""
        check_new_passphrase(passphrase)
        return self._cipher(passphrase).encrypt(self.nonce, data, context)

    def decrypt(self, passphrase: str, data: bytes, context: bytes) -> bytes:
        try:
            return self._cipher(passphrase).decrypt(self.nonce, data, context)
        except InvalidTag:
            raise WrongPassphrase from None

    def _cipher(self, passphrase: str) -> AESGCM:
        # hashlib's scrypt lets other threads run, so a scheduler goes on planning meanwhile.
        key = hashlib.scrypt(
            _normalise(passphrase).encode(errors="surrogatepass"),
            salt=self.salt,
            n=2**self.log2_n,
            r=self.r,
            p=self.p,
            maxmem=_MAX_MEMORY,
            dklen=_KEY_BYTES,
        )
        return AESGCM(key)


def new_encryption() -> Encryption:
    """Returns parameters for one use. They take 64 MiB, which a small scheduler can spare."""
    salt, nonce = os.urandom(_SALT_BYTES), os.urandom(_NONCE_BYTES)
    return Encryption("scrypt+aes-256-gcm", 16, 8, 2, salt, nonce)


def check_new_passphrase(passphrase: str) -> str:
    """Refuses one that is easy to guess, or that could not be typed at a prompt."""
    text = _normalise(passphrase)
    if len(text) < MIN_LENGTH or not text.isprintable():
        raise BadInput(
            f"a passphrase is one line of at least {MIN_LENGTH} printable characters; "
            "make one with `openssl rand -hex 24`"
        )
    return passphrase


def _normalise(passphrase: str) -> str:
    """Keyboards and editors spell the same accented letter in different ways."""
    return unicodedata.normalize("NFKC", passphrase).strip()
