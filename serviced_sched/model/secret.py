"""Secrets, as the store holds them."""

from serviced_sched.model.value import Value


class SealedSecret(Value, frozen=True):
    app: str
    name: str
    ciphertext: str
    updated: float = 0.0
