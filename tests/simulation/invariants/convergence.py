"""Checks that once faults end, the cluster runs what was asked for, and then nothing changes."""

from collections import Counter

from serviced_sched.model.service import PER_HOST
from tests.simulation.kinds import COMMON_TARGETS, FINITE, kind_of
from tests.simulation.machine import MEMORY

QUIET = 400.0  # longer than any back-off, and than the time between sweeps


def unsettled(world):
    """Returns the first thing that is not as it should be, or an empty string."""
    snapshot, assignments = world.intents.snapshot(), world.documents.assignments()
    live = [machine for machine in world.hosts if not machine.is_dead]
    if snapshot.restored:
        return "the store is taken to have gone back in time"
    for machine in world.machines.values():
        if not machine.is_dead and not (machine.is_up and machine.agent.is_ready):
            return f"{machine.name} has not joined"
    for machine in world.hosts:
        if why := _host_unsettled(world, snapshot, machine):
            return why
    if why := world.moves.unsettled():
        return why
    for service in snapshot.services.values():
        if why := _service_unsettled(world, service, assignments, live):
            return f"{service.key} {why}"
    owners = {job.id: snapshot.services.get(job.service) for job in snapshot.open_jobs()}
    gated = {name for name, service in owners.items() if service and _is_gated(world, service)}
    for job in snapshot.open_jobs():
        # An update that waits for a dependency keeps its locks, and a rebalance needs them all.
        is_queued = gated and job.kind == "rebalance" and snapshot.status(job).state == "waiting"
        if not (job.id in gated or is_queued):
            return f"{job.kind} {job.id} is open"
    return ""


def check_stays_quiet(world):
    before = world.documents.writes, world.containers.changes
    world.run(QUIET)
    if (world.documents.writes, world.containers.changes) != before:
        world.kernel.fail("it stays at rest", "an assignment or a container changed")
    world.run(0)


def _host_unsettled(world, snapshot, machine):
    document = world.documents.by_host.get(machine.name)
    assignments = document.assignments if document else ()
    if snapshot.avoided_until(machine.name):
        return f"{machine.name} is still avoided"
    if machine.is_dead:
        is_awaited = machine.name in snapshot.hosts and not (document and document.lost)
        return f"{machine.name} is dead, but not marked as lost" if is_awaited else ""
    if document and document.lost:
        return f"{machine.name} is back, but still lost"
    if hung := machine.daemon.hung():
        return f"{hung[0].service}/{hung[0].slot} still hangs"
    ended = {
        assignment.serial
        for assignment in assignments
        if _has_ended(world, machine, assignment, snapshot)
    }
    for assignment in assignments:
        if assignment.goal not in ("run", "standby"):
            return f"{assignment.id} still has the goal {assignment.goal}"
        is_up = snapshot.report(assignment).ready and kind_of(assignment.service) not in FINITE
        if assignment.goal == "run" and not is_up and assignment.serial not in ended:
            return f"{assignment.id} is not ready"
    wanted = {assignment.serial for assignment in assignments if assignment.goal == "run"} - ended
    running = {ref.serial for ref in machine.daemon.running()}
    existing = {ref.serial for ref in machine.daemon.container_ids()} - ended
    if not wanted == running == existing:
        return f"{machine.name} runs {sorted(running)} of {sorted(existing)}, not {sorted(wanted)}"
    for ref, mounts in machine.daemon.mounted.items():
        # Disposable data that was lost is created again, under the record that it had.
        is_disposable = kind_of(ref.service) == "cache"
        if not (is_disposable or all(map(world.data_safety.is_on_record, mounts.values()))):
            return f"the data of {ref.service}/{ref.slot} is not on record"
    return ""


def _has_ended(world, machine, assignment, snapshot):
    """Returns whether it is correct that the assignment's container no longer runs."""
    kind, phase = kind_of(assignment.service), snapshot.report(assignment).phase
    if kind in FINITE:
        return phase == "completed" and any(m.daemon.has_completed(kind) for m in world.hosts)
    if kind in ("once", "retry") and phase == "exited":
        world.count_case("no restart by policy")
        return all(ref.serial != assignment.serial for ref in machine.daemon.running())
    return False


def _service_unsettled(world, service, assignments, live):
    names = [machine.name for machine in live]
    own = [
        c for c in assignments if c.service == service.key and c.goal == "run" and c.host in names
    ]
    if service.state != "running":
        return f"is not yet {service.state}" if own or service.state == "removed" else ""
    if max(Counter(assignment.index for assignment in own).values(), default=1) > 1:
        return "has two assignments for a slot"
    wanted = len(live) if service.instances == PER_HOST else service.instances
    if len(own) > wanted:
        return f"has {len(own)} instances, not {wanted}"
    if _is_gated(world, service):
        return ""
    if any((c.revision, c.restarts) != (service.revision, service.restarts) for c in own):
        return "has an outdated instance"
    taken = {assignment.index for assignment in own}
    free = [name for name in names if _has_room(world, service, assignments, name)]
    if service.instances == PER_HOST:
        missing = set(free) - {assignment.host for assignment in own}
        return f"is missing from {sorted(missing)}" if missing else ""
    stranded = {c.index for c in assignments if c.service == service.key and c.is_active} - taken
    vacant = [*sorted(stranded), *(n for n in range(wanted) if n not in taken | stranded)]
    for index in vacant[: wanted - len(own)]:
        homes = _data_hosts(world, service, index)
        if homes <= set(free) if homes else len(free) > service.standby:
            return f"lacks instance {index}, though {free} have room"
    return ""


def _data_hosts(world, service, index):
    """Returns the hosts whose local data an instance has used, or must share."""
    common = {mount.source for mount in service.task.volumes if mount.target in COMMON_TARGETS}
    return {
        host
        for host, document in world.documents.by_host.items()
        for record in document.volumes
        if record.id.kind != "remote" and record.datastore != "nas" and not service.disposable_data
        if (service.key, index) in record.users or record.id.name in common
    }


def _has_room(world, service, assignments, host):
    """Returns whether an instance fits. Standbys count in full, though some share their room."""
    there = [each for each in assignments if each.host == host and not each.is_freed]
    if service.task.ports and any(assignment.service == service.key for assignment in there):
        return False
    return sum(world.operator.memory_of(c.service) for c in there) + service.memory <= MEMORY


def _is_gated(world, service):
    """Returns whether something that the service depends on is not fully up."""
    for needed in map(world.intents.services.get, service.dependencies):
        if needed.task.one_shot:
            live = {machine.name for machine in world.hosts if not machine.is_dead}
            up = sum(
                c.service == needed.key and c.host in live for c in world.documents.assignments()
            )
        else:
            running = (ref for machine in world.hosts for ref in machine.daemon.running())
            up = sum(ref.service == needed.key for ref in running)
        if needed.state != "running" or up < max(needed.instances, 1):
            return True
    return False
