"""Secrets, as the store holds them and as Compose files refer to them."""

from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from serviced_sched.model.names import service_key
from serviced_sched.model.service import Service
from serviced_sched.model.value import Value

MAX_SECRET_BYTES = 64 * 1024  # Linux refuses an environment variable of twice this size
TOO_LARGE = f"a secret holds at most {MAX_SECRET_BYTES // 1024}K; put larger data on a volume"


class SealedSecret(Value, frozen=True):
    """An encrypted secret, as it is stored."""

    app: str
    name: str
    ciphertext: str
    key_id: str = ""  # the id of the key that encrypted it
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


class MissingSecret(NamedTuple):
    """A secret that services use, but that is not stored."""

    key: str  # its APP.NAME
    users: list[str]  # the keys of those services

    @property
    def warning(self) -> str:
        return (
            f"{', '.join(self.users)} cannot start until secret {self.key} exists; "
            f"run `secret set {self.key}`"
        )


def users_of_secrets(services: Iterable[Service]) -> dict[str, list[str]]:
    """Returns the keys of the services that use each secret, by the secret's APP.NAME."""
    users: dict[str, list[str]] = {}
    for service in services:
        for source in {use.source for use in service.task.secrets}:
            users.setdefault(service_key(service.app, source), []).append(service.key)
    return {secret: sorted(users[secret]) for secret in sorted(users)}


def find_missing_secrets(
    services: Iterable[Service], stored: Container[str] = ()
) -> list[MissingSecret]:
    """Returns the secrets that the services use, except those whose APP.NAME is in `stored`."""
    users = users_of_secrets(services)
    return [MissingSecret(key, users[key]) for key in users if key not in stored]


def missing_secret_warnings(services: Iterable[Service], stored: Container[str]) -> list[str]:
    """Returns a warning for each secret that the services use, but that is not stored."""
    return [missing.warning for missing in find_missing_secrets(services, stored)]
