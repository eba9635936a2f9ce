"""Short ways to write clusters. Unless stated, a host has 8G and an instance reserves 1G."""

from base64 import b64encode
from collections import Counter
from hashlib import sha256

from msgspec.structs import replace

from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.model.assignment import Assignment, HostAssignments
from serviced_sched.model.host import Host
from serviced_sched.model.network import HostNetwork
from serviced_sched.model.network_records import ServiceEndpoints
from serviced_sched.model.report import UP_AND_READY, HostReport
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import Task, revision_of

G = 1024**3


def host(name, **fields):
    return Host(name, **{"cpu": 8000, "memory": 8 * G} | fields)


def networked_host(name, **fields):
    """Returns a host that is on the cluster network."""
    key = b64encode(sha256(name.encode()).digest()).decode()
    own = {"network": HostNetwork("wireguard", key, 4981), "address": f"{name}.example"}
    return host(name, **own | fields)


def service(name, instances=1, task=None, **fields):
    task = task or Task(image=name)
    fields = {"memory": G} | fields
    return Service(name, instances=instances, task=task, revision=revision_of(task), **fields)


def cluster(hosts, services=(), placed=None, pools=()):
    """Returns a snapshot.

    `hosts` may be a string of one-letter names. `placed` gives each service's hosts by index.
    """
    hosts = [host(each) if isinstance(each, str) else each for each in hosts]
    snapshot = Snapshot(pools={p.name: p for p in pools}, hosts={h.name: h for h in hosts})
    for order, each in enumerate(services):
        snapshot.services[each.key] = replace(each, order=order)
    assignments = {each.name: [] for each in hosts}
    for name, homes in (placed or {}).items():
        owner = snapshot.services[f"default.{name}"]
        for index, home in enumerate(homes):
            if home not in (None, "-"):
                serial = len(assignments[home]) + 1
                assignments[home].append(
                    Assignment(owner.key, index, home, serial, owner.revision, claims=None)
                )
    for name, own in assignments.items():
        snapshot.host_assignments[name] = HostAssignments(
            next_serial=len(own) + 1, assignments=tuple(own)
        )
        snapshot.reports[name] = HostReport({assignment.serial: UP_AND_READY for assignment in own})
    return snapshot


def leave_subnets(snapshot, count):
    """Leaves only `count` subnets free in the range 10.9.0.0/24.

    The others are blocked by stable addresses from an earlier range.
    """
    snapshot.settings = replace(snapshot.settings, network_range="10.9.0.0/24")
    for first in range(32 + 8 * count, 256, 8):
        snapshot.endpoints[f"old.s{first}"] = ServiceEndpoints(f"10.9.0.{first + 1}")
    return snapshot


def redefine(snapshot, name, **fields):
    if "task" in fields:
        fields["revision"] = revision_of(fields["task"])
    key = f"default.{name}"
    snapshot.services[key] = replace(snapshot.services[key], **fields)


def definitions(*services, **top):
    """Parses services. Unless a test sets `monitor`, a new instance counts once it is ready."""
    entries = [{"image": each["name"], "memory": "1G"} | each for each in services]
    for entry in entries:
        entry["update_config"] = {"monitor": 0} | entry.get("update_config", {})
        if "rollback_config" in entry:
            entry["rollback_config"] = {"monitor": 0} | entry["rollback_config"]
    return parse_definitions({"services": entries} | top)


def where(snapshot, name):
    """Returns the host of each index that is assigned to run."""
    own = (c for c in snapshot.assignments() if c.service == f"default.{name}" and c.is_active)
    return dict(sorted((assignment.index, assignment.host) for assignment in own))


def spread(snapshot, name):
    return dict(Counter(where(snapshot, name).values()))


def reasons(snapshot, name):
    waiting = snapshot.waiting.get(f"default.{name}", ())
    return {index: entry.reason for entry in waiting for index in entry.indexes()}


def addresses(snapshot):
    """Returns each assignment's cluster address, by its id."""
    documents = snapshot.host_assignments.items()
    return {f"{host}-{n}": a for host, each in documents for n, a in each.addresses().items()}


def unaddressed(snapshot):
    """Returns the ids of the assignments that should have a cluster address, but have none."""
    known = addresses(snapshot)
    return [
        assignment.id
        for assignment in snapshot.assignments()
        if snapshot.hosts[assignment.host].network and snapshot.task_of(assignment).needs_address
        if assignment.goal != "follow" and assignment.id not in known
    ]
