"""Stores the secrets whose values a Compose file finds in files and variables."""

import shlex
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from serviced_sched.cli.commands.secrets import unmeant
from serviced_sched.cli.output import tell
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


def values(
    sources: Iterable[SecretSource], known: Container[str] = ()
) -> dict[SecretSource, bytes]:
    """One that the cluster knows already need not be at hand."""
    found, problems = {}, []
    for source in sources:
        try:
            found[source] = _value(source)
        except ValueError as error:
            if source.key not in known:
                fix = f"mend that, or run `secret set {source.key}` first"
                problems.append(Problem(f"{error}; {fix}", source.where))
    if problems:
        raise BadInput(*problems)
    return found


def _value(source: SecretSource) -> bytes:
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


@contextmanager
def stored(definitions: Definitions, document: dict[str, Any], client: Client) -> Iterator[None]:
    """Around an `apply`. It replaces none: no plan shows that, and no rollback would undo it."""
    sources = definitions.secret_sources
    known = _stored_keys(client) if sources else set()
    at_hand = values(sources, known)
    if changed := _changed(at_hand, known, client):
        # If the app is another project's, this says so, and nobody is told to replace its secret.
        # With `prune`, not even an unchanged copy of the files passes for that project.
        client.plan(document, prune=True)
        raise Blocked("\n".join((*map(_differs, changed), "Nothing was changed.")))
    fresh = {source: value for source, value in at_hand.items() if source.key not in known}
    done: list[SecretSource] = []
    try:
        for source, value in fresh.items():
            client.set_secret(source.app, source.name, value)
            done.append(source)
        yield
    except Unreachable:  # the definitions may have been stored
        raise
    except SchedulerError:
        for source in done:
            with suppress(SchedulerError):
                client.remove_secret(source.app, source.name)
        raise
    for source, value in fresh.items():
        tell("note", f"stored secret {source.key} from {source.file or source.variable}")
        for warning in unmeant(value):
            tell("warning", f"secret {source.key}: {warning}")
    if kept := [source.key for source in sources if source not in at_hand]:
        tell("note", f"kept the stored value of {', '.join(kept)}; `secret set` changes a secret")


def _changed(
    at_hand: Mapping[SecretSource, bytes], known: Container[str], client: Client
) -> list[SecretSource]:
    return [
        source
        for source, value in at_hand.items()
        if source.key in known and not client.compare_secret(source.app, source.name, value)["same"]
    ]


def _differs(source: SecretSource) -> str:
    command = f"secret set {source.key}"
    if source.file:
        command += f" --file {shlex.quote(str(source.file))}"
    return (
        f"{source.where}: {source.file or source.variable} differs from the stored secret "
        f"{source.key}. To use the new value, run `{command}`, apply "
        "again, and `restart` its services. To keep the stored one, mark it `external: true`"
    )


def stopping_an_apply(definitions: Definitions, client: Client) -> list[str]:
    """A plan's warnings of changed secrets. A viewer may not compare them, and gets none."""
    if not (sources := definitions.secret_sources):
        return []
    try:
        at_hand = values(sources, {source.key for source in sources})
        changed = _changed(at_hand, _stored_keys(client), client)
    except (Forbidden, Blocked):
        return []
    return [f"`apply` of these files would stop: {_differs(source)}" for source in changed]


def _stored_keys(client: Client) -> set[str]:
    return {service_key(row["app"], row["name"]) for row in client.secrets()}


def foreseen(definitions: Definitions, warnings: Sequence[str]) -> list[str]:
    """A plan's warnings, without those of secrets that `apply` would store."""
    sources = definitions.secret_sources
    readable = values(sources, {source.key for source in sources})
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
