"""Stores the secrets that a Compose file takes from files and environment variables."""

import shlex
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from serviced_sched.cli.commands.secrets import find_encoding_warnings
from serviced_sched.cli.output import print_message
from serviced_sched.client import Client
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.errors import (
    BadInput,
    Blocked,
    Forbidden,
    Problem,
    SchedulerError,
    Unreachable,
)
from serviced_sched.model.names import service_key
from serviced_sched.model.secret import (
    MAX_SECRET_BYTES,
    TOO_LARGE,
    SecretSource,
    find_missing_secrets,
)


def read_values(
    sources: Iterable[SecretSource], stored_keys: Container[str] = ()
) -> dict[SecretSource, bytes]:
    """Reads each secret's value. Only a secret in `stored_keys` may have no readable value."""
    found, problems = {}, []
    for source in sources:
        try:
            found[source] = _read_value(source)
        except ValueError as error:
            if source.key not in stored_keys:
                fix = f"fix that, or run `secret set {source.key}` first"
                problems.append(Problem(f"{error}; {fix}", source.where))
    if problems:
        raise BadInput(*problems)
    return found


class NewSecrets:
    """The secrets that an `apply` must store. Creating this only reads and compares them.

    It never replaces a stored secret, because no plan would show that and no rollback would undo
    it.
    """

    def __init__(self, definitions: Definitions, document: dict[str, Any], client: Client) -> None:
        self._definitions, self._client = definitions, client
        sources = definitions.secret_sources
        stored_keys = _fetch_stored_keys(client) if sources else set()
        available = read_values(sources, stored_keys)
        if changed := _find_changed(available, stored_keys, client):
            # If the app belongs to another project, this plan raises that error first, so the user
            # is not told to replace that project's secret. With `prune`, the plan refuses even an
            # unchanged copy of that project's files.
            client.plan(document, prune=True, builds=dict.fromkeys(definitions.local.builds, ""))
            raise Blocked("\n".join((*map(_describe_difference, changed), "Nothing was changed.")))
        self._values = {s: value for s, value in available.items() if s.key not in stored_keys}
        self._kept = [source.key for source in sources if source not in available]

    def preview(self, warnings: Sequence[str]) -> list[str]:
        """Says what would be stored. Returns a dry run's warnings, less those that this fixes."""
        self._report("would store")
        return drop_missing_secret_warnings(warnings, self._definitions, self._values)

    @contextmanager
    def stored(self) -> Iterator[None]:
        """Stores the secrets before an `apply`, and removes them if the `apply` is refused."""
        created: list[SecretSource] = []
        try:
            for source, value in self._values.items():
                self._client.set_secret(source.app, source.name, value)
                created.append(source)
            yield
        except Unreachable:  # The definitions may have been stored, so the secrets stay.
            raise
        except SchedulerError:
            for source in created:
                with suppress(SchedulerError):
                    self._client.remove_secret(source.app, source.name)
            raise
        self._report("stored")
        if kept := ", ".join(self._kept):
            print_message("note", f"kept the stored value of {kept}; `secret set` changes a secret")

    def _report(self, verb: str) -> None:
        for source, value in self._values.items():
            print_message(
                "note", f"{verb} secret {source.key} from {source.file or source.variable}"
            )
            for warning in find_encoding_warnings(value):
                print_message("warning", f"secret {source.key}: {warning}")


def find_changed_secret_warnings(definitions: Definitions, client: Client) -> list[str]:
    """Returns a warning for each changed secret that would stop an `apply`.

    A viewer's token may not compare secrets, so a viewer gets no warnings.
    """
    if not (sources := definitions.secret_sources):
        return []
    try:
        available = read_values(sources, {source.key for source in sources})
        changed = _find_changed(available, _fetch_stored_keys(client), client)
    except (Forbidden, Blocked):
        return []
    return [
        f"`apply` of these files would stop: {_describe_difference(source)}" for source in changed
    ]


def drop_warnings_that_apply_fixes(definitions: Definitions, warnings: Sequence[str]) -> list[str]:
    """Returns a plan's warnings, without those about missing secrets that `apply` would store."""
    sources = definitions.secret_sources
    readable = read_values(sources, {source.key for source in sources})
    return drop_missing_secret_warnings(warnings, definitions, readable)


def drop_missing_secret_warnings(
    warnings: Sequence[str], definitions: Definitions, supplied: Collection[SecretSource]
) -> list[str]:
    """Removes the warnings that the `supplied` secrets are missing.

    The API gives warnings as plain text, so this builds the ones to remove from the definitions.
    """
    keys = {source.key for source in supplied}
    missing = find_missing_secrets(definitions.services)
    resolved = {secret.warning for secret in missing if secret.key in keys}
    return [warning for warning in warnings if warning not in resolved]


def _read_value(source: SecretSource) -> bytes:
    value = source.variable_value.encode(errors="surrogateescape")
    if source.file:
        try:
            with source.file.open("rb") as file:
                value = file.read(MAX_SECRET_BYTES + 1)
        except OSError as error:
            raise ValueError(f"cannot read {source.file}: {error.strerror}") from None
    if not value.strip(b"\r\n"):
        raise ValueError(f"{source.file or source.variable} has no value")
    if len(value) > MAX_SECRET_BYTES:
        raise ValueError(TOO_LARGE)
    return value


def _find_changed(
    available: Mapping[SecretSource, bytes], stored_keys: Container[str], client: Client
) -> list[SecretSource]:
    return [
        source
        for source, value in available.items()
        if source.key in stored_keys
        and not client.compare_secret(source.app, source.name, value)["same"]
    ]


def _describe_difference(source: SecretSource) -> str:
    command = f"secret set {source.key}"
    if source.file:
        command += f" --file {shlex.quote(str(source.file))}"
    return (
        f"{source.where}: {source.file or source.variable} differs from the stored secret "
        f"{source.key}. To use the new value, run `{command}`, apply "
        "again, and `restart` its services. To keep the stored one, mark it `external: true`"
    )


def _fetch_stored_keys(client: Client) -> set[str]:
    return {service_key(row["app"], row["name"]) for row in client.secrets()}
