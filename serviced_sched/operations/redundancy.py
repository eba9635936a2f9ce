"""`check` and `capacity` as JSON. The API and `--cluster FILE` share these."""

from collections.abc import Callable, Collection

from serviced_sched.analysis.capacity import capacity
from serviced_sched.analysis.redundancy_check import check
from serviced_sched.model.errors import BadInput, parsed_field
from serviced_sched.model.names import DEFAULT_POOL
from serviced_sched.model.service import BY_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import Task, revision_of
from serviced_sched.model.units import format_list, parse_cpu, parse_size, to_cores
from serviced_sched.operations.checks import data_warnings
from serviced_sched.operations.edits import find_service
from serviced_sched.operations.listings.views import Json, slot

_PROBE = "(new)"  # no service can have this name


def check_report(
    snapshot: Snapshot, now: float, lose: str, time_limit: float, schedulers: Collection[str] = ()
) -> Json:
    result = check(snapshot, now, lose, time_limit, schedulers)
    stuck = [
        (assignment.service, assignment.index)
        for failure in result.failures
        for assignment in failure.reasons
    ]
    notes = data_warnings.held_by_data(snapshot, stuck) + data_warnings.disposable(snapshot)
    return {
        "redundant": not result.failures,
        "by": lose,
        "losses": result.losses,
        "failures": [
            {
                "lose": failure.lose,
                "verdict": failure.verdict,
                "unplaced": failure.unplaced,
                "blocked_by": list(failure.blocked_by),
                "instances": [
                    slot(assignment.service, assignment.index)
                    | {"host": assignment.host, "reason": reason}
                    for assignment, reason in failure.reasons.items()
                ],
            }
            for failure in result.failures
        ],
        "unreserved": sum(result.unreserved.values()),
        "warnings": result.warnings + notes + _unreserved_warnings(result.unreserved),
    }


def capacity_report(
    snapshot: Snapshot,
    now: float,
    service: str | None = None,
    *,
    cpu: str | None = None,
    memory: str | None = None,
    pool: str | None = None,
    lose: str | None = None,
    schedulers: Collection[str] = (),
) -> Json:
    if service is None:
        wanted = _of_size(cpu, memory, DEFAULT_POOL if pool is None else pool)
    elif (cpu, memory, pool) == (None, None, None):
        wanted = find_service(snapshot, service)
    else:
        raise BadInput(
            "a service has its own size and pool; give either it or cpu, memory and pool"
        )
    label = snapshot.pool(wanted.pool).redundancy or BY_HOST if lose is None else lose
    result = capacity(snapshot, now, wanted, label, schedulers)
    return {
        "service": None if service is None else wanted.key,
        "pool": wanted.pool,
        "cpu": to_cores(result.service.cpu),
        "memory": result.service.memory,
        "fit": result.fit,
        "fit_redundant": result.redundant,
        "by": label,
        "limits": [{"rule": rule, "hosts": hosts} for rule, hosts in result.limits],
        "limiting_loss": result.stuck or None,
        "blocker": result.blocker or None,
        "warnings": result.warnings + _unreserved_warnings(result.unreserved),
    }


def _unreserved_warnings(counts: dict[str, int]) -> list[str]:
    if not counts:
        return []
    return [
        f"no memory is reserved for {format_list(list(counts))}, so the hosts may be fuller "
        "than they look; set `memory` (a limit reserves nothing), or the pool's `size.default`"
    ]


def _of_size(cpu: str | None, memory: str | None, pool: str) -> Service:
    cores, size = _amount("cpu", parse_cpu, cpu), _amount("memory", parse_size, memory)
    if not (cores or size):
        raise BadInput("name a service, or give a cpu or a memory above 0, such as --memory 2G")
    return Service(_PROBE, revision=revision_of(Task()), cpu=cores, memory=size, pool=pool)


def _amount(name: str, parse: Callable[[str], int], text: str | None) -> int:
    return 0 if text is None else parsed_field(name, parse, text)
