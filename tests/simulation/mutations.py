"""Mutations that each remove one safeguard, with the invariant that must then be violated."""

from types import SimpleNamespace
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.agent.worker import lifecycle, mounts, receiving
from serviced_sched.agent.worker.session import Lease
from serviced_sched.agent.worker.volume_locks import VolumeLocks
from serviced_sched.model.assignment import HostBackoff
from serviced_sched.model.task import ALWAYS_RESTART
from serviced_sched.operations import commit
from serviced_sched.placement.usage.volumes import VolumeIndex
from serviced_sched.planning import bad_hosts, host_loss, slots, volumes
from serviced_sched.planning.data_moves import records, steps
from serviced_sched.planning.replace import budget
from serviced_sched.planning.start_order import Gates
from serviced_sched.store.election import Term
from serviced_sched.store.liveness import HostLiveness
from tests.simulation.copying import Sender
from tests.simulation.invariants import moves
from tests.simulation.moves import ENDS


class Mutation(NamedTuple):
    replacement: tuple  # the arguments for `setattr`
    favoured: list[str]  # the faults and kinds of service that expose it quickly
    invariant: str


def _unfenced(term, writes):
    term._store.commit(writes)


def _one_by_one(*arguments, commits=commit.commits):
    writes = (write for batch in commits(*arguments) for write in batch)
    return [[write] for write in sorted(writes, key=lambda each: "revisions/" not in each.key)]


def _blame_at_once(state, service, slots):
    for assignment in state.ledger.assignments_of(service.key):
        if bad_hosts.fails_to_start(state.snapshot.report(assignment)):
            state.set_backoff(
                assignment.host, HostBackoff(service.key, state.now, 1, state.now + 60)
            )


def _never(*_):
    """Its code replaces another function's, since several modules import that one by name."""
    return False


def _removing_unused(state, review=volumes.update_records):
    for host, record in list(state.ledger.volumes.all()):
        if record.exists and not (
            record.remove_by or volumes.services_using(state, (host, record))
        ):
            state.ledger.volumes.put(host, replace(record, remove_by=state.now + 60))
    return review(state)


def _always_restarting(progress, task, *rest, exited=lifecycle._exited):
    return exited(progress, replace(task, restart_policy=ALWAYS_RESTART), *rest)


MUTATIONS = {
    "no fence": Mutation(
        (Term, "commit", _unfenced),
        ["pause in a call", "late write"],
        "a deposed leader changes nothing",
    ),
    "no lease": Mutation(
        (Lease, "has_expired", lambda *_: False), ["partition"], "`stop` never overlaps"
    ),
    "no brake": Mutation(
        (host_loss, "brakes", lambda _: {}), ["mass partition"], "the brake holds"
    ),
    "no fresh grace": Mutation(
        (HostLiveness, "interrupt", lambda _: None), ["partition", "outage"], "a full grace"
    ),
    "wait as replace": Mutation(
        (host_loss.may_still_run, "__code__", _never.__code__),
        ["partition"],
        "`wait` never overlaps",
    ),
    "blame unproved": Mutation(
        (bad_hosts, "retry_on_other_hosts", _blame_at_once),
        ["bad image"],
        "no host is blamed for an image",
    ),
    "piecemeal applies": Mutation((commit, "commits", _one_by_one), [], "applies are whole"),
    "data starts first": Mutation(
        (budget.stops_first_for_data, "__code__", _never.__code__), ["shard"], "no two writers"
    ),
    "shared disk as replace": Mutation(
        (VolumeIndex, "on_disconnect", lambda *_: "replace"), ["san", "partition"], "no two writers"
    ),
    "no wait for a former name": Mutation(
        (volumes, "_predecessors", lambda *_: []), ["files"], "no two writers"
    ),
    "data ties nothing": Mutation(
        (VolumeIndex, "last_host", lambda *_: None), ["shard"], "no start on empty storage"
    ),
    "missing data is created": Mutation(
        (mounts, "_is_local", _never), ["shard", "lost volume"], "no start on empty storage"
    ),
    "unused data is deleted": Mutation(
        (volumes, "update_records", _removing_unused),
        ["shard"],
        "only `volume remove` deletes data",
    ),
    "no restart policy": Mutation(
        (lifecycle, "_exited", _always_restarting),
        ["once", "container crash"],
        "restart policies hold",
    ),
    "completion is forgotten": Mutation(
        (slots.has_completed, "__code__", _never.__code__),
        ["migrate", "partition"],
        "completed work is not repeated",
    ),
    "no wait for a one-shot": Mutation(
        (Gates, "_has_completed", lambda *_: True), ["site"], "a one-shot comes first"
    ),
}


def _switching_at_once(state, move, job, _group):
    return steps._switch(state, move, job)


def _never_syncing(sender, *arguments, final, send=Sender.send):
    send(sender, *arguments, final=False)


def _deleting_old_copy(*arguments, as_old_copy=records.as_old_copy):
    return replace(as_old_copy(*arguments), remove_by=1e10)


# These are tried on the seeds that aim at moves of data.
MOVE_MUTATIONS = {
    "no final copy": Mutation(
        (steps, "_final_copy", _switching_at_once), ["db"], moves.NO_LOST_WRITE
    ),
    "no sync": Mutation((Sender, "send", _never_syncing), ["db"], moves.NO_LOST_WRITE),
    "no seal": Mutation((VolumeLocks, "raise_to", _never), ["db"], moves.ONE_LOCATION),
    "half a switch is cancelled": Mutation(
        (records, "has_switched", _never),
        ["db", "agent crash", "leader", "switch"],
        moves.ONE_LOCATION,
    ),
    "locks are ignored": Mutation(
        (VolumeLocks, "open_for_use", lambda *_, **__: None), ["db", "restore"], moves.NO_OLD_COPY
    ),
    "any caller is admitted": Mutation(
        (receiving, "hmac", SimpleNamespace(compare_digest=lambda *_: True)),
        ["db"],
        moves.TWO_HOSTS,
    ),
    "the old copy is deleted": Mutation(
        (records, "as_old_copy", _deleting_old_copy), ["db"], "only `volume remove` deletes data"
    ),
    "no minimum": Mutation((steps, "why_not_stop", lambda *_: None), ["twins"], moves.AVAILABLE),
    "no start after a cancellation": Mutation(
        (records, "_start_again", _never), ["db", "cancel"], ENDS
    ),
    "incomplete copies stay": Mutation(
        (VolumeLocks, "delete", lambda *_, **__: None), ["db", "cancel"], ENDS
    ),
}
