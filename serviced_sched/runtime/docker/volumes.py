"""Keeps apart two named volumes whose names read the same.

A host's name may hold dots. So `a.b.c.0` is index 0's volume `c` of app `b` on host `a`, and also
volume `0` of app `c` on host `a.b`, and the two hosts may share a daemon.
"""

from contextlib import suppress

from docker import APIClient
from docker.errors import NotFound

from serviced_sched.runtime.docker.container import NamedVolume


def claim_name(api: APIClient, volume: NamedVolume) -> str:
    """The first to ask keeps the usual name. So does a volume that was made without labels."""
    if not volume.name.rpartition(".")[2].isdecimal():
        return volume.name  # it has only one reading
    with suppress(NotFound):
        api.inspect_volume(volume.spare_name)
        return volume.spare_name
    # If it exists, Docker answers with it as it is, so two who ask at once agree.
    found = api.create_volume(volume.name, labels=volume.labels)["Labels"] or {}
    is_ours = all(found.get(key, value) == value for key, value in volume.labels.items())
    return volume.name if is_ours else volume.spare_name
