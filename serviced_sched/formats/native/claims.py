"""What a placement holds, where it lists its cards instead of its claims."""

from collections.abc import Mapping

from serviced_sched.formats.native.inventory import PlacementEntry
from serviced_sched.model.devices import WHOLE, claimed_devices, device_claim
from serviced_sched.model.errors import did_you_mean
from serviced_sched.model.host import Host
from serviced_sched.model.ports import host_ports, port_claims
from serviced_sched.model.service import Service
from serviced_sched.model.storage import Datastore, disk_claim


def claims_something(service: Service) -> bool:
    task = service.task
    return bool(task.devices or service.sized_volumes or port_claims(task.ports))


def claims_of(
    entry: PlacementEntry,
    service: Service,
    host: Host,
    stores: Mapping[str, Datastore],
) -> tuple[str, ...] | None:
    """`stores` are its slot's, by volume. Raises ValueError."""
    if not entry.devices:
        return entry.claims
    if entry.claims is not None:
        if set(entry.devices) != set(claimed_devices(entry.claims)):
            raise ValueError("are not the cards in `claims`; keep one of the two keys")
        return entry.claims
    if entry.goal == "standby":
        raise ValueError("cannot name a standby's primary; give `claims` instead, or neither")
    kinds = {device.id: device.kind for device in host.devices}
    shares = {request.kind: request.share for request in service.task.devices}
    claims = list(port_claims(host_ports(service.task, is_networked=host.network is not None)))
    for card in dict.fromkeys(entry.devices):
        if card not in kinds:
            hint = did_you_mean(card, kinds) or "; add it to the host's `devices`"
            raise ValueError(f"{entry.host} has no device {card}{hint}")
        claims.append(device_claim(card, shares.get(kinds[card], WHOLE)))
    for name in (volume.source for volume in service.sized_volumes):
        if name not in stores:
            raise ValueError(f"with these, volume {name} needs its datastore; add it to `disks`")
        claims.append(disk_claim(name, stores[name]))
    return tuple(claims)
