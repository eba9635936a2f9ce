"""Finds what a document's services take from this machine: their builds and their mounts."""

from collections.abc import Iterator, Sequence
from os.path import normpath
from pathlib import Path

from serviced_sched.formats.native.mounts import RelativeSource, VolumeEntry
from serviced_sched.formats.native.service import ServiceEntry
from serviced_sched.formats.native.source import Fault, Source, quote
from serviced_sched.formats.native.task import UNNAMED_IMAGE
from serviced_sched.model.local_sources import SERVICE_CONTEXT, LocalBuild, LocalMount, LocalSources
from serviced_sched.model.names import service_key
from serviced_sched.model.service import Service

Written = Sequence[tuple[Service, ServiceEntry]]


def find_local_sources(written: Written, source: Source, folder: Path | None) -> LocalSources:
    if folder is None:
        return LocalSources()
    return LocalSources(_find_builds(written, source), tuple(_find_mounts(written, source, folder)))


def _find_builds(written: Written, source: Source) -> dict[str, LocalBuild]:
    return {
        service.key: LocalBuild(
            entry.build.to_recipe(),
            source.where(("services", n, "build")),
            has_image=entry.image != UNNAMED_IMAGE,
        )
        for n, (service, entry) in enumerate(written)
        if entry.build
    }


def _find_mounts(written: Written, source: Source, folder: Path) -> Iterator[LocalMount]:
    for n, (service, entry) in enumerate(written):
        for m, mount in enumerate(entry.volumes):
            if _is_local(mount, entry):
                yield LocalMount(
                    service.key,
                    mount.target,
                    Path(normpath(mount.source)),
                    Path(normpath(folder)),
                    source.where(("services", n, "volumes", m)),
                    mount.read_only,
                    bool(mount.send),
                    mount.create if "create" in mount.model_fields_set else None,
                )


def _is_local(mount: VolumeEntry, service: ServiceEntry) -> bool:
    """A shared path, or one that differs by instance, is the hosts' even if it is relative."""
    if mount.send is not None:
        return mount.send
    has_placeholder = service.templated and "@{" in mount.source + mount.target
    return isinstance(mount.source, RelativeSource) and not (mount.shared or has_placeholder)


def find_build_faults(written: Written) -> Iterator[Fault]:
    built = {service.key for service, entry in written if entry.build}
    for n, (service, entry) in enumerate(written):
        if not entry.build:
            continue
        for name, context in entry.build.additional_contexts.items():
            other = context.removeprefix(SERVICE_CONTEXT)
            if other != context and service_key(service.app, other) not in built:
                message = f"no service {quote(other)} is built here; check its name and its profile"
                yield ("services", n, "build", "additional_contexts", name), message
