"""Lets `run` start a service that a profile has kept out of the cluster, as Compose does."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from msgspec import structs

from serviced_sched.cli.commands.definitions import DefinitionFiles, apply_files, is_up
from serviced_sched.cli.output import print_message, print_warnings
from serviced_sched.cli.target import Target
from serviced_sched.client import BadInput, Client, Forbidden
from serviced_sched.formats.compose.project import ComposeOptions, find_default_files
from serviced_sched.formats.load import load_definitions
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.local_sources import SERVICE_CONTEXT
from serviced_sched.model.service import Service

_HERE = [Path()]
_EVERY_PROFILE = ComposeOptions(profiles=("*",))
# It marks a service that `run` keeps up to date. An `apply` of that service removes the tag.
_TAG = "stored-by-run"


def find_hidden_tool(client: Client, name: str) -> str | None:
    """Returns the key of this folder's service of that name, if only its profile has kept it out.

    The rest of its app must be in the cluster, so a stray folder never deploys anything. A service
    that `apply` has stored is left alone, since `apply` may have had other files or variables.
    """
    with suppress(BadInput, Forbidden, OSError):
        if find_default_files(Path()):
            usual = {service.key for service in load_definitions(_HERE)[0].services}
            for service in load_definitions(_HERE, _EVERY_PROFILE)[0].services:
                if name in (service.name, service.key) and service.key not in usual:
                    return service.key if _is_ours_to_store(client, service) else None
    return None


def _is_ours_to_store(client: Client, tool: Service) -> bool:
    stored = {row["service"] for row in client.services(app=tool.app)}
    if tool.name not in stored:
        return bool(stored)
    return any(
        (entry.get("app"), entry["name"]) == (tool.app, tool.name) and _TAG in entry.get("tags", ())
        for entry in client.snapshot()["services"]
    )


def store_hidden_tool(client: Client, target: Target, key: str, *, dry_run: bool) -> None:
    """Builds and applies only that service, stopped. Nothing else of the project changes."""
    loaded = DefinitionFiles(
        _HERE,
        _EVERY_PROFILE,
        is_local=is_up(target),
        is_preview=dry_run,
        select=partial(_only, key),
    )
    print_warnings(apply_files(client, loaded, client.apply, dry_run)["warnings"])
    verb = "would be" if dry_run else "is now"
    print_message("note", f"{key} {verb} stored as this folder defines it, stopped")


def _only(key: str, definitions: Definitions) -> Definitions:
    [service] = (each for each in definitions.services if each.key == key)
    local, secrets = definitions.local, {use.source for use in service.task.secrets}
    contexts = local.builds[key].recipe.additional_contexts if key in local.builds else {}
    if any(context.startswith(SERVICE_CONTEXT) for context in contexts.values()):
        raise BadInput(
            f"{key} is built from another service; store it with `apply . --profile NAME`"
        )
    written = (each.path for each in local.mounts if each.service != key and not each.read_only)
    tags = (*service.tags, _TAG)
    return replace(
        definitions,
        services=(structs.replace(service, launch="manual", state="stopped", tags=tags),),
        secret_sources=tuple(each for each in definitions.secret_sources if each.name in secrets),
        local=replace(
            local,
            builds={key: local.builds[key]} if key in local.builds else {},
            mounts=[each for each in local.mounts if each.service == key],
            written_by_others=[*local.written_by_others, *written],
        ),
    )
