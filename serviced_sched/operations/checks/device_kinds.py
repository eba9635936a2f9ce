"""Turns a named resource into a request for devices, where the hosts offer it as a kind of device.

A Compose file's `generic_resources` cannot say which of the two it means. Only the hosts can.
"""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from serviced_sched.model.devices import MAX_DEVICES, DeviceRequest
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import revision_of
from serviced_sched.placement.facts import Inventory


def resolve_device_kinds(snapshot: Snapshot, services: Iterable[Service]) -> Iterator[Service]:
    inventory = Inventory(snapshot)
    for service in services:
        yield _with_devices(inventory, service) if service.resources else service


def _with_devices(inventory: Inventory, service: Service) -> Service:
    # The stored service counts too, so that its meaning stays while such hosts are being replaced.
    stored = inventory.snapshot.services.get(service.key)
    kinds = {*inventory.device_models, *(_requested_kinds(stored) if stored else ())}
    kinds -= inventory.resources | _requested_kinds(service)
    counts = {
        name: amount
        for name, amount in service.resources.items()
        if name in kinds and amount <= MAX_DEVICES
    }
    if not counts:
        return service
    requests = (*service.task.devices, *(DeviceRequest(*each) for each in counts.items()))
    # Another order of the same requests would be a new revision, and replace the containers.
    if stored and set(requests) == set(stored.task.devices):
        requests = stored.task.devices
    task = replace(service.task, devices=requests)
    rest = {name: amount for name, amount in service.resources.items() if name not in counts}
    return replace(service, resources=rest, task=task, revision=revision_of(task))


def _requested_kinds(service: Service) -> set[str]:
    return {request.kind for request in service.task.devices}
