"""Chooses the fewest instances whose moves relieve a host that is short of memory.

It goes by measured memory, both of the instances and of the hosts that take them. Each move must
also pass the test that the leader makes before it moves an instance. It does no I/O and reads no
clock.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.model.assignment import Assignment
from serviced_sched.model.job import Move
from serviced_sched.model.reasons import Reason
from serviced_sched.model.samples import HostSamples
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.units import format_size
from serviced_sched.placement.ledger import Trial
from serviced_sched.placement.table import Vector
from serviced_sched.planning.replace.budget import Budget, is_out_of_service
from serviced_sched.planning.replace.successors import may_overlap, successor_for_move, why_tied
from serviced_sched.planning.slots import slots_of
from serviced_sched.planning.state import PlanState

# An instance that fills host after host has a leak, which no further move will cure.
_MAX_MOVES_OF_INSTANCE, _WEEK = 2, 7 * 86400.0
# An instance whose move has failed waits twice as long each time.
_PAUSE_AFTER_FAILURE, _LONGEST_PAUSE = 30.0, 3600.0
_PAUSE_AFTER_CANCEL = 600.0

SlotId = tuple[str, int]

_NO_SAMPLES = HostSamples()


class Relief(NamedTuple):
    """The moves for one host. With neither moves nor an obstacle, the host needs none now."""

    moves: tuple[Move, ...] = ()
    sizes: tuple[int, ...] = ()  # the memory that each of those instances uses
    obstacle: str = ""


class _Candidate(NamedTuple):
    assignment: Assignment
    memory: int
    excess: int  # what it uses beyond its reservation


def plan_relief(
    snapshot: Snapshot,
    now: float,
    hosts: Iterable[str],
    samples: Mapping[str, HostSamples],
    expected: Mapping[SlotId, int],
) -> dict[str, Relief]:
    """Returns the relief for each of the hosts. It edits the snapshot, so give it a fork.

    `expected` has what recently moved instances used before, to which they are likely to grow.
    """
    search = _Search(snapshot, now, samples, expected)
    return {host: search.relieve(host) for host in sorted(hosts)}


def may_need_moves(samples: HostSamples) -> bool:
    """It is false for a host that has enough again, and only waits for its shortage to end."""
    return not samples.headroom or samples.headroom.to_recover > 0


def find_overfilled_hosts(moves: Iterable[Move], samples: Mapping[str, HostSamples]) -> set[str]:
    """Returns the hosts that these moves would bring close to a shortage, as far as is measured."""
    gains: Counter[str] = Counter()
    for move in moves:
        memory = _memory_of(samples.get(move.source, _NO_SAMPLES), move.serial) or 0
        gains[move.source] -= memory
        gains[move.target] += memory
    headrooms = {host: samples.get(host, _NO_SAMPLES).headroom for host in gains}
    return {
        host for host, headroom in headrooms.items() if headroom and gains[host] > headroom.room
    }


class _Search:
    def __init__(
        self,
        snapshot: Snapshot,
        now: float,
        samples: Mapping[str, HostSamples],
        expected: Mapping[SlotId, int],
    ) -> None:
        self._state = PlanState(snapshot)
        self._state.now, self._ledger, self._samples = now, self._state.ledger, samples
        self._resting = _find_resting(snapshot, now)
        self._room = self._ledger.table.column(lambda host: self._room_on(host.name, expected))
        self._promise_room_to_open_jobs()
        self._budgets: dict[str, Budget] = {}
        # What the moves for earlier hosts have added to the ledger.
        self._made: list[tuple[_Candidate, Assignment]] = []

    def relieve(self, host: str) -> Relief:
        samples = self._samples.get(host, _NO_SAMPLES)
        if _was_just_stopped(self._state.snapshot, host, self._state.now):
            return Relief(obstacle="its last relief was cancelled or rejected")
        if not samples.headroom:
            return Relief(obstacle=f"its use is not known: {samples.problem or 'it reports none'}")
        candidates = self._find_candidates(host, samples)
        # The samples may be older than a stop, and some instances may be on their way out.
        measured = sum(sample.held for sample in samples.samples.values())
        leaving = measured - sum(each.memory for each in candidates)
        to_recover = samples.headroom.to_recover - leaving
        to_minimum = samples.headroom.to_minimum - leaving
        if to_recover <= 0:
            return Relief()
        chosen, obstacles = self._choose(candidates, to_recover)
        if not chosen and to_minimum > 0:  # The host stays closed, but is out of danger.
            chosen, _ = self._choose(candidates, to_minimum)
        if not chosen:
            return Relief(obstacle=_describe(to_recover, candidates, obstacles))
        self._made += chosen
        moves = tuple(Move.of(old.assignment, new.host) for old, new in chosen)
        return Relief(moves, tuple(old.memory for old, _ in chosen))

    def _room_on(self, host: str, expected: Mapping[SlotId, int]) -> int:
        """Returns the measured room, less what the instances that have just arrived will use."""
        samples = self._samples.get(host, _NO_SAMPLES)
        room = samples.headroom.room if samples.headroom else 0
        for each in self._ledger.assignments_on(host) if room else ():
            if each.takes_room and each.goal != "stop":
                used = _memory_of(samples, each.serial)
                reserved = self._ledger.service(each.service).memory if used is None else 0
                coming = max(reserved, expected.get((each.service, each.index), 0))
                room -= max(coming - (used or 0), 0)
        return room

    def _promise_room_to_open_jobs(self) -> None:
        """Counts the moves of other reliefs that have no successor yet."""
        ledger, jobs = self._ledger, self._state.jobs.open()
        for move in (move for job in jobs if job.traits.relieves for move in job.moves):
            slot = (
                each for each in ledger.assignments_of(move.service) if each.index == move.index
            )
            if move.target in ledger.table.row and all(each.host != move.target for each in slot):
                memory = _memory_of(self._samples.get(move.source, _NO_SAMPLES), move.serial)
                self._room[ledger.table.row[move.target]] -= memory or 0

    def _find_candidates(self, host: str, samples: HostSamples) -> list[_Candidate]:
        """Returns the measured instances that are to stay on the host, the largest first."""
        ledger, found = self._ledger, []
        on_host = ledger.assignments_on(host)
        moving = {
            (key, each.index)
            for key in {each.service for each in on_host}
            for each in ledger.unordered_assignments(key)
            if each.is_successor and each.host != host
        }
        for each in on_host:
            is_leaving = each.goal == "stop" or (each.service, each.index) in moving
            if not is_leaving and (memory := _memory_of(samples, each.serial)):
                found.append(_Candidate(each, memory, memory - ledger.service(each.service).memory))
        return sorted(found, key=lambda each: -each.memory)

    def _choose(
        self, candidates: Sequence[_Candidate], needed: int
    ) -> tuple[list[tuple[_Candidate, Assignment]], dict[_Candidate, str]]:
        """Returns moves that free this much, or none, and why other instances cannot move.

        Taking the largest first gives the fewest moves. Of those that are enough by themselves, the
        one that is furthest over its reservation goes, as it is the likely cause.
        """
        chosen: list[tuple[_Candidate, Assignment]] = []
        obstacles: dict[_Candidate, str] = {}
        left, room = list(candidates), self._room.copy()
        with self._ledger.trial() as trial:
            for old, new in self._made:
                self._apply(trial, room, old, new)
            while left and needed > 0:
                enough = (each for each in left if each.memory >= needed)
                old = max(enough, key=lambda each: each.excess, default=left[0])
                left.remove(old)
                found = self._why_stays(old.assignment) or self._find_successor(old, room)
                if isinstance(found, str):
                    obstacles[old] = found
                else:
                    self._apply(trial, room, old, found)
                    chosen.append((old, found))
                    needed -= old.memory
        self._state.changes += 1
        return (chosen if needed <= 0 else []), obstacles

    def _apply(self, trial: Trial, room: Vector, old: _Candidate, new: Assignment) -> None:
        trial.remove([old.assignment])
        trial.add([new])
        room[self._ledger.table.row[new.host]] -= old.memory
        self._state.changes += 1

    def _why_stays(self, old: Assignment) -> str:
        state, service = self._state, self._ledger.service(old.service)
        if why := why_tied(state, old):
            return why.text
        if not service.movable:
            return "it has `movable: false`"
        if service.task.one_shot:
            return "it would run again if it were moved"
        if state.last_host(service, old.index):  # Otherwise `why_tied` has said so.
            return "it would lose its disposable data"
        if service.gang:
            return "it is in a gang"
        if state.jobs.update_of(old.service) or not old.is_active:
            return "it is being replaced"
        return self._resting.get((old.service, old.index), "")

    def _find_successor(self, old: _Candidate, room: Vector) -> Assignment | str:
        state, service = self._state, self._ledger.service(old.assignment.service)
        if service.key not in self._budgets:
            self._budgets[service.key] = Budget(state, service, slots_of(state, service).values())
        budget = self._budgets[service.key]
        # The job would wait for those to return, while the moves of other instances could help.
        must_wait = not (may_overlap(state, service) or is_out_of_service(state, old.assignment))
        if must_wait and len(budget.down) >= budget.batch:
            return "it must stop first, and other instances of its service are down"
        with self._ledger.trial() as trial:
            trial.restrict(room >= old.memory, f"has no {format_size(old.memory)} to spare")
            found = successor_for_move(state, service, old.assignment, budget)
        if isinstance(found, Reason):
            return found.text
        return replace(found.assignment, goal="run", serial=self._ledger.temporary_serial())


def _memory_of(samples: HostSamples, serial: int) -> int | None:
    sample = samples.samples.get(serial)
    return sample.held if sample and sample.memory is not None else None


def _find_resting(snapshot: Snapshot, now: float) -> dict[SlotId, str]:
    """Returns the instances that earlier reliefs rule out, and why."""
    moves, failures = Counter[SlotId](), defaultdict(list)
    for slot, was_made, age in _earlier_moves(snapshot, now):
        if was_made:
            moves[slot] += 1
        else:
            failures[slot].append(age)
    resting = {
        slot: "its last move failed"
        for slot, ages in failures.items()
        if min(ages) < min(_PAUSE_AFTER_FAILURE * 2 ** (len(ages) - 1), _LONGEST_PAUSE)
    }
    for slot, count in moves.items():
        if count >= _MAX_MOVES_OF_INSTANCE:
            resting[slot] = (
                f"it has been moved {count} times this week, and may have a leak; give it a "
                "memory limit"
            )
    return resting


def _earlier_moves(snapshot: Snapshot, now: float) -> Iterator[tuple[SlotId, bool, float]]:
    """Yields each move that a recent relief made or failed to make, and how long ago it ended."""
    for job in snapshot.jobs.values():
        status = snapshot.status(job)
        if not job.traits.relieves or status.ended is None or now - status.ended >= _WEEK:
            continue
        # The moves share their source, so they are made in order.
        made = [n for n in range(len(job.moves)) if n not in status.skipped][: status.done]
        for position in (*made, *status.skipped.keys() & range(len(job.moves))):
            move = job.moves[position]
            if _runs_the_same_since(snapshot, move.service, job.submitted):
                yield (move.service, move.index), position in made, now - status.ended


def _runs_the_same_since(snapshot: Snapshot, key: str, time: float) -> bool:
    """A new revision may have fixed a leak. A version that only scales the service has not."""
    if not (service := snapshot.services.get(key)):
        return False
    if service.version == 1:  # It may have been removed and created again.
        return service.applied <= time
    pairs = pairwise(snapshot.versions(service))
    return not any(new.applied > time and new.revision != old.revision for old, new in pairs)


def _was_just_stopped(snapshot: Snapshot, host: str, now: float) -> bool:
    """Whether an operator or a filter has recently stopped a relief of the host."""
    jobs = (job for job in snapshot.jobs.values() if job.traits.relieves and job.host == host)
    return any(
        status.state in ("cancelled", "rejected")
        and now - (status.ended or 0) < _PAUSE_AFTER_CANCEL
        for status in map(snapshot.status, jobs)
    )


def _describe(
    needed: int, candidates: Collection[_Candidate], obstacles: Mapping[_Candidate, str]
) -> str:
    if sum(each.memory for each in candidates) < needed:
        return (
            f"it needs {format_size(needed)} more, and its instances use less than that; look "
            "for other programs there"
        )
    largest = max(obstacles, key=lambda each: each.memory)
    name = f"{largest.assignment.service}/{largest.assignment.index}"
    return f"{name} uses {format_size(largest.memory)}, but cannot move: {obstacles[largest]}"
