"""Decides whether a host is let in, and what it may read and write. It does no I/O.

Whatever is not allowed here is refused, so a new kind of record is out of every worker's reach.
"""

import zlib
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from msgspec import json
from msgspec.structs import replace

from serviced_sched.agent.gateway.reports import leaves_room
from serviced_sched.model.assignment import HostAssignments
from serviced_sched.model.cluster import Member
from serviced_sched.model.host import MAX_INSTANCES_PER_HOST, Host
from serviced_sched.model.host_session import HostSession
from serviced_sched.model.identity import Authority, HostIdentity
from serviced_sched.model.names import service_key, split_key
from serviced_sched.model.report import HostReport
from serviced_sched.model.task import Task
from serviced_sched.security.certificates import Holder
from serviced_sched.store import layout, records
from serviced_sched.store.backup import RESTORING
from serviced_sched.store.interface import Delete, Operation, Put, folder_of
from serviced_sched.store.remote.protocol import NotAllowed

# `member`: the store has the host's identity.
# `waiting`: the store has lost data, so it cannot say. The host learns only that.
# `unknown`: the store is in order, but lacks the identity.
Standing = Literal["member", "waiting", "unknown"]

_SHARED_KEYS = (layout.CLUSTER, layout.RESTORED, layout.SETTINGS, "meta/directory")
_OWN_FOLDERS = (
    layout.AGENTS,
    layout.HOSTS,
    layout.STATUS,
    layout.ASSIGNMENTS,
    records.IDENTITIES.folder,
)
# The most that a record may hold as JSON. Every scheduler keeps it in memory.
_MAX_BYTES = {layout.AGENTS: 4 * 1024, layout.HOSTS: 256 * 1024, layout.STATUS: 4 * 1024**2}
_MAX_UNKNOWN_BYTES = 64 * 1024  # for the fields of a newer release
_MAX_REPORTS = 10 * MAX_INSTANCES_PER_HOST
_MAX_COUNT = 2**48  # The leader counts on from an offer's numbers, and must not run out.


class StoreState(NamedTuple):
    """What the store says, as far as one host's standing depends on it."""

    own_cluster: str  # the id of the cluster that the gateway belongs to
    stored_cluster: str  # empty if the store holds none
    is_restored: bool
    identity: HostIdentity | None


def standing_of(holder: Holder, state: StoreState) -> Standing:
    if state.stored_cluster != state.own_cluster or state.stored_cluster == RESTORING:
        return "waiting"
    if state.identity and state.identity.id == holder.identity:
        return "member"
    return "waiting" if state.is_restored else "unknown"


def is_removed(
    holder: Holder, state: StoreState, session: HostSession | None, authority: Authority | None
) -> bool:
    """A missing identity is no proof, as the store may have gone back to before the host joined."""
    if state.stored_cluster != state.own_cluster or standing_of(holder, state) == "member":
        return False
    # A certificate's times are in whole seconds.
    is_replaced = state.identity is not None and state.identity.joined > holder.issued + 1
    is_listed = authority is not None and holder.identity in authority.removed
    return is_replaced or is_listed or (session is not None and session.identity == holder.identity)


def certificate_problem(holder: Holder, authority: Authority | None, now: float) -> str:
    """Returns why a certificate that passed the handshake is no longer accepted, or ""."""
    if now >= holder.expires:
        return "its certificate has expired"
    if authority and holder.issuer not in authority.ids:
        return "its certificate's CA is no longer trusted"
    return ""


def check_read(host: str, keys: Collection[str], document: HostAssignments, *, watch: bool) -> None:
    """Raises NotAllowed. `document` is the host's own, and matters only for revisions.

    `network_scope.py` decides on the records of the cluster network.
    """
    # Any host's DNS answers for any published port, and looks up one name at a time.
    is_lookup = len(keys) == 1 and not watch
    revisions = {records.REVISIONS.key(each.revision) for each in document.assignments}
    for key in keys:
        folder, _, name = key.partition("/")
        is_shared = key in _SHARED_KEYS or folder in layout.NETWORK_FOLDERS
        is_shared = is_shared or (folder == layout.BACKENDS and is_lookup)
        if not (is_shared or key in revisions or (folder in _OWN_FOLDERS and name == host)):
            raise NotAllowed(f"host {host} may not read {key}")


def check_secret(
    host: str, secret: str, document: HostAssignments, tasks: Mapping[str, Task]
) -> None:
    """Raises NotAllowed. A standby, or a successor that waits, needs no secret until it starts."""
    for assignment in document.assignments:
        task, app = tasks.get(assignment.revision), split_key(assignment.service)[0]
        uses = task.secrets if task and not assignment.is_dormant else ()
        if any(service_key(app, use.source) == secret for use in uses):
            return
    raise NotAllowed(f"host {host} is not assigned anything that uses secret {secret}")


def check_write(identity: HostIdentity, operation: Operation) -> None:
    """Raises NotAllowed, unless the host's own agent could have made the operation."""
    key, folder = operation.key, folder_of(operation.key)
    if folder not in _MAX_BYTES or key != layout.key(folder, identity.name):
        raise NotAllowed(f"host {identity.name} may not change {key}")
    if problem := _write_problem(identity, operation):
        raise NotAllowed(f"host {identity.name} may not change {key} in this way: {problem}")


def _write_problem(identity: HostIdentity, operation: Operation) -> str:
    folder = folder_of(operation.key)
    if not isinstance(operation, Put):
        # Deleting the status would restart its version, on which marking a host as lost depends.
        is_forbidden = isinstance(operation, Delete) and folder != layout.AGENTS
        return "only `remove-host` deletes it" if is_forbidden else ""
    is_tied_to_session = operation.ephemeral and operation.version is None
    if is_tied_to_session != (folder == layout.AGENTS):
        return "an agent's record, and no other, must end with its session"
    try:
        # The size is checked first, as a small record can expand to fill the memory.
        text = layout.expanded(operation.data, _MAX_BYTES[folder] + 1)
        if max(len(text), len(operation.data)) > _MAX_BYTES[folder]:
            return f"it is over {_MAX_BYTES[folder]:,} bytes"
        value = layout.decode_checked(operation.key, operation.data, records.KINDS[folder])
        if len(text) > 2 * len(json.encode(value)) + _MAX_UNKNOWN_BYTES:
            return "most of it is not a part of such a record"
        if isinstance(value, HostReport):
            return _report_problem(identity.name, value)
    except (layout.CorruptRecord, zlib.error) as error:
        return str(error)[:200]
    return _member_problem(value) if isinstance(value, Member) else _host_problem(identity, value)


def _member_problem(member: Member) -> str:
    if member.roles != ("worker",):
        return "it joined as a worker; start it with --role worker"
    # Otherwise schedulers would not verify that its address leads to this host.
    if not member.has_identity or (member.url and not member.url.startswith("https://")):
        return "its API must speak TLS, with the host's certificate"
    return ""


def _host_problem(identity: HostIdentity, host: Host) -> str:
    if host.pool == identity.pool:
        return ""
    return (
        f"it joined pool {identity.pool}; start it with --pool {identity.pool}, or join again "
        f"with a token from `join-token --host {identity.name} --pool {host.pool}`"
    )


def _report_problem(host: str, report: HostReport) -> str:
    if len(report.assignments) > _MAX_REPORTS:
        return f"it reports on more than {_MAX_REPORTS:,} instances"
    if offer := report.ahead:
        if max(offer.generation, offer.next_serial) > _MAX_COUNT:
            return "its offer's numbers are out of range"
        if len(offer.assignments) > _MAX_REPORTS or not leaves_room(offer):
            return "its offer is too large"
        # An offer that the leader could not read back would make it forget what the host has.
        layout.check(host, b"", replace(offer, cluster="any"), records.ASSIGNMENTS)
    return ""
