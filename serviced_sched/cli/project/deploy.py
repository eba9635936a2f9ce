"""Gives a cluster the images and the files that definitions take from this machine."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from serviced_sched.cli.files import SavedSources
from serviced_sched.cli.output import print_message, print_warnings
from serviced_sched.cli.project import docker_command
from serviced_sched.cli.project.image_builds import ImageBuilds
from serviced_sched.cli.project.mounted_files import MountedFiles
from serviced_sched.cli.project.options import BuildOptions
from serviced_sched.cli.project.platforms import check_image, host_architectures
from serviced_sched.cli.project.send_images import send_images, tag_local_images
from serviced_sched.client import Client
from serviced_sched.formats.local_mounts import (
    MountPlan,
    plan_mounts,
    with_host_folders,
    with_project_files,
)
from serviced_sched.formats.native.entry import Context
from serviced_sched.formats.native.read import read_source
from serviced_sched.formats.native.source import Source, combine_problems
from serviced_sched.formats.native.write import (
    definitions_document,
    non_default_fields,
    with_local_sources,
)
from serviced_sched.model.builds import has_digest
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.errors import BadInput, Stale
from serviced_sched.model.names import service_key, split_key
from serviced_sched.model.service import Service
from serviced_sched.model.units import format_list

if TYPE_CHECKING:
    from serviced_sched.model.api import ApplyResult, ChangeRow, SentImage, ServiceChange

    # `Client.apply`, with everything but the definitions, `builds` and `dry_run`.
    Apply = Callable[..., ApplyResult]


class Delivery(NamedTuple):
    """Definitions whose images and files the cluster has received."""

    document: dict[str, Any]
    builds: dict[str, str] | None  # None if nothing came from this machine
    images: list[SentImage]

    def apply(self, send: Apply) -> ApplyResult:
        result = send(self.document, builds=self.builds)
        if self.images:
            result["images"] = self.images
        return result


class Deployment:
    """Definitions as a cluster takes them. Creating this reads files, but builds and sends nothing.

    With `is_local` the hosts are this machine, as under `up`. Mounts then stay bind mounts, so
    that edits show at once, and no image is pushed.
    """

    def __init__(self, definitions: Definitions, options: BuildOptions, *, is_local: bool) -> None:
        self._is_local, self._options = is_local, options
        self._mounts = MountPlan() if is_local else plan_mounts(definitions)
        if self._mounts.conflicts:
            raise combine_problems(self._mounts.conflicts)
        print_warnings(self._mounts.warnings)
        self._files = MountedFiles(self._mounts.sent)
        self._as_read = with_host_folders(definitions, self._mounts)
        options = replace(options, registry=None, no_push=True) if is_local else options
        self._images = ImageBuilds(with_project_files(self._as_read, self._files.digests), options)
        self.definitions = self._images.definitions
        self.document = _write_document(self.definitions)
        self.missing = [*self._images.problems, *self._files.missing]

    @property
    def unbuilt(self) -> dict[str, str] | None:
        """The `builds` of a preview, which tell the cluster to assume the stored ones."""
        return dict.fromkeys(self._images.builders, "") or None

    @property
    def builds_images(self) -> bool:
        return bool(self._images.to_build)

    def to_saved(self) -> tuple[dict[str, Any], SavedSources | None]:
        """Returns a saved plan's definitions, with any `build` and `send` keys, and its sources."""
        if not (self._as_read.local.builds or self._mounts.sent):
            return self.document, None
        document = _write_document(self._as_read)
        arguments = [f"{name}={value}" for name, value in self._options.arguments.items()]
        options = asdict(self._options) | {"build_arg": arguments}
        return (
            with_local_sources(document, self._as_read, self._mounts.sent),
            SavedSources(list(self._files.digests.values()), options),
        )

    @classmethod
    def from_saved(cls, document: object, sources: SavedSources, is_local: bool) -> Deployment:
        """Raises Stale if a mounted file has changed since the plan was made."""
        definitions = read_source(Source(document), Context(Path("/"))).definitions
        try:
            options = msgspec.convert(sources.build_options, BuildOptions)
        except msgspec.ValidationError as error:
            raise BadInput(f"is not a saved plan ({error}); make one with plan --out") from None
        deployment = cls(definitions, options, is_local=is_local)
        deployment.check_nothing_is_missing()
        files = zip_longest(deployment._files.digests.items(), sources.files)
        if changed := [str(now[0].path) for now, planned in files if now and now[1] != planned]:
            raise Stale(f"{format_list(changed)} changed after this plan was made; plan again")
        return deployment

    def check_nothing_is_missing(self) -> None:
        if self.missing:
            raise combine_problems(self.missing)

    def mention_unbuilt(self) -> None:
        if self.builds_images:
            print_message(
                "note",
                "nothing was built, so this assumes that no image from this machine has changed; "
                f"`apply` builds {format_list(self._images.to_build)}, and rolls out new images",
            )

    def preview(self, send: Apply) -> ApplyResult:
        result = send(self.document, builds=self.unbuilt, dry_run=True)
        unknown = (
            _key_of(row) for row in result["changes"] if "service" in row and "digest" not in row
        )
        if self._options.no_build and (keys := [k for k in unknown if k in self._images.builders]):
            raise BadInput(f"--no-build: {format_list(keys)} would have no image; build it once")
        self.mention_unbuilt()
        return result

    def build_here(self) -> dict[str, str]:
        """Builds for hosts that use this machine's Docker. Returns each service's build."""
        builds = dict(self.unbuilt or {})
        if not self.builds_images:
            return builds
        from serviced_sched.runtime.docker.engine import DEFAULT_ENDPOINT

        # The hosts do not follow Docker's contexts, and an image must be built where they look.
        os.environ["DOCKER_HOST"] = os.environ.get("DOCKER_HOST") or DEFAULT_ENDPOINT
        images = self._images.build({})
        for app, ids in _by_app({key: image.id for key, image in images.items()}).items():
            named = tag_local_images(app, list(dict.fromkeys(ids.values())))
            builds |= {key: named[image_id] for key, image_id in ids.items()}
        return builds

    def deliver(self, client: Client, send: Apply) -> Delivery:
        """Builds every image, and only then pushes or uploads anything."""
        preview = []
        if self.builds_images:  # A build can take minutes, so a dry run first finds any refusal.
            preview = send(self.document, builds=self.unbuilt, optimize=None, dry_run=True)[
                "changes"
            ]
        if self._is_local:
            return Delivery(self.document, self.build_here() or None, [])
        builds, rows = dict(self.unbuilt or {}), []
        if self.builds_images:
            architectures = self._find_architectures(client)
            images = self._images.build(architectures)
            unpublished = self._find_unpublished_images(client, preview, architectures)
            builds |= (pushed := self._images.push(images))
            names = self._images.name_images({k: images[k] for k in images if k not in pushed})
            for app, by_key in _by_app(names | unpublished).items():
                sent = send_images(client, app, list(dict.fromkeys(by_key.values())))
                builds |= {key: sent.builds[name] for key, name in by_key.items()}
                rows += sent.rows
        self._files.upload(client)
        return Delivery(self.document, builds if builds or self._files.digests else None, rows)

    def _find_architectures(self, client: Client) -> dict[str, set[str]]:
        hosts, services = client.hosts(), self.definitions.services
        found = {service.key: host_architectures(service, hosts) for service in services}
        if not any(found.values()):
            print_warnings(["no host says which CPU it has, so images are built for this one's"])
        # Only the cluster can evaluate a constraint, so a plan shows which hosts it leaves.
        if constrained := [s for s in services if s.requires and len(found[s.key]) > 1]:
            placements = client.plan(self.document, builds=self.unbuilt)["placements"]
            for service in constrained:
                used = {row["host"] for row in placements if _key_of(row) == service.key}
                chosen = (host for host in hosts if host["name"] in used)
                found[service.key] = host_architectures(service, chosen) or found[service.key]
        return found

    def _find_unpublished_images(
        self, client: Client, preview: Iterable[ChangeRow], architectures: Mapping[str, set[str]]
    ) -> dict[str, str]:
        """Returns the image of each service that has no `build`, but needs this machine's image.

        A project that builds often has such an image: its own base, which no registry has.
        """
        rows = {_key_of(row): row for row in preview if "service" in row}
        found = {}
        for service in self.definitions.services:
            key, name = service.key, service.task.image
            if key in self._images.builders or key not in rows or not _may_be_local(service):
                continue
            image = docker_command.inspect_image(name)
            if image and image.may_be_unpublished and _lacks_image(client, rows[key], image):
                print_warnings(check_image(service, image.architecture, architectures[key]))
                found[key] = name
        return found


def _may_be_local(service: Service) -> bool:
    image = service.task.image
    return bool(image) and not has_digest(image) and service.task.pull_policy != "always"


def _lacks_image(client: Client, row: ServiceChange, image: docker_command.LocalImage) -> bool:
    """Returns whether the hosts depend on this machine for the service's image."""
    if not (digest := row.get("digest")):
        return True
    # This Docker may be a host's, and then the other hosts need not have the image.
    if digest == image.id != row.get("previous_digest") and not image.repo_digests:
        return True
    # It was sent before. The cluster lists it even if it has lost every copy.
    return any((each["app"], each["digest"]) == (row["app"], digest) for each in client.images())


def _key_of(row: Mapping[str, Any]) -> str:
    return service_key(row["app"], row["service"])


def _by_app(values: Mapping[str, str]) -> dict[str, dict[str, str]]:
    groups: dict[str, dict[str, str]] = {}
    for key, value in values.items():
        groups.setdefault(split_key(key)[0], {})[key] = value
    return groups


def _write_document(definitions: Definitions) -> dict[str, Any]:
    document = definitions_document(definitions)
    if projects := definitions.projects:
        document["projects"] = [{"app": app} | non_default_fields(p) for app, p in projects.items()]
    return document
