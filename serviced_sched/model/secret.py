"""Secrets, as the store holds them and as files name them."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from serviced_sched.model.names import service_key
from serviced_sched.model.service import Service
from serviced_sched.model.value import Value

MAX_SECRET_BYTES = 64 * 1024  # Linux refuses a variable of twice this
TOO_LARGE = f"a secret holds at most {MAX_SECRET_BYTES // 1024}K; put larger data on a volume"


class SealedSecret(Value, frozen=True):
    app: str
    name: str
    ciphertext: str
    key_id: str = ""  # of the key that sealed it
    created: float = 0.0
    updated: float = 0.0  # when its value was last set

    @property
    def key(self) -> str:
        return service_key(self.app, self.name)


@dataclass(frozen=True)
class SecretSource:
    """Where a Compose file finds a secret's value: in a file, or else in a variable."""

    app: str
    name: str
    where: str = field(compare=False)
    file: Path | None
    variable: str
    variable_value: str = field(repr=False)

    @property
    def key(self) -> str:
        return service_key(self.app, self.name)


def users_of_secrets(services: Iterable[Service]) -> dict[str, list[str]]:
    """For each APP.NAME, the keys of the services that use it."""
    users: dict[str, list[str]] = {}
    for service in services:
        for source in {use.source for use in service.task.secrets}:
            users.setdefault(service_key(service.app, source), []).append(service.key)
    return {secret: sorted(users[secret]) for secret in sorted(users)}


def absent_secrets(services: Iterable[Service], stored: Container[str]) -> list[str]:
    """A warning for each secret that is used, but not stored."""
    return [
        f"{', '.join(users)} {_until(secret)}"
        for secret, users in users_of_secrets(services).items()
        if secret not in stored
    ]


def tells_of_absence(warning: str, secret: str) -> bool:
    return warning.endswith(_until(secret))


def _until(secret: str) -> str:
    return f"cannot start until secret {secret} exists; run `secret set {secret}`"
