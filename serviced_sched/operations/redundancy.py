"""The operations `check` (can the cluster survive a loss?) and `capacity` (what still fits?)."""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from serviced_sched.analysis import redundancy_check
from serviced_sched.analysis.capacity import capacity as count_capacity
from serviced_sched.analysis.mirrors import on_any_pair
from serviced_sched.analysis.overload import Overload
from serviced_sched.model import api
from serviced_sched.model.action import DEFAULT_TIME_LIMIT
from serviced_sched.model.control_plane import UNKNOWN_CONTROL_PLANE, ControlPlane
from serviced_sched.model.errors import BadInput, NotFound, parsed_field
from serviced_sched.model.mirrors import mirrored_size
from serviced_sched.model.named_resources import parse_resources, without_zeros
from serviced_sched.model.names import DEFAULT_POOL
from serviced_sched.model.service import BY_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import Task, revision_of
from serviced_sched.model.units import counted, format_list, parse_cpu, parse_size, to_cores
from serviced_sched.operations.checks.data_warnings import (
    disposable_data_notes,
    pinned_by_data_notes,
)
from serviced_sched.operations.listings.rows import slot_row
from serviced_sched.operations.operation import ClusterView, query
from serviced_sched.operations.service_lookup import find_service
from serviced_sched.operations.visibility import resolve_name
from serviced_sched.placement.facts import Inventory
from serviced_sched.placement.unknown_names import find_unknown_names

_IMAGINARY_SERVICE = "(new)"  # no service can have this name


class CheckRequest(Struct, frozen=True):
    lose: str = BY_HOST  # or a label, to lose all the hosts that share one of its values
    time_limit: float = DEFAULT_TIME_LIMIT


class CapacityRequest(Struct, frozen=True):
    """Names a service, or else gives a size and a pool."""

    service: str | None = None
    cpu: str | None = None
    memory: str | None = None
    pool: str | None = None
    lose: str | None = None  # by default, the loss that the pool must survive
    resources: tuple[str, ...] = ()  # part of the size, each like "licences=1"


@query("viewer")
def check(cluster: ClusterView, request: CheckRequest) -> api.CheckResult:
    return check_report(
        cluster.snapshot, cluster.now, request.lose, request.time_limit, cluster.control_plane()
    )


@query("viewer", per_app=True)
def capacity(cluster: ClusterView, request: CapacityRequest) -> api.CapacityResult:
    service = None if request.service is None else resolve_name(cluster, request.service)
    snapshot, cpu, memory, pool = cluster.snapshot, request.cpu, request.memory, request.pool
    if service is None:
        wanted = _make_service_of_size(snapshot, request)
    elif (cpu, memory, pool) == (None, None, None) and not request.resources:
        wanted = find_service(snapshot, service)
    else:
        raise BadInput(
            "a service has its own size and pool; give either it or cpu, memory, resource and pool"
        )
    label = (
        snapshot.pool(wanted.pool).redundancy or BY_HOST if request.lose is None else request.lose
    )
    # The existing instance keeps its own two hosts, so the new ones get another name.
    new = replace(on_any_pair(wanted), name=_IMAGINARY_SERVICE) if mirrored_size(wanted) else wanted
    result = count_capacity(snapshot, cluster.now, new, label, cluster.control_plane())
    return {
        "service": None if service is None else wanted.key,
        "pool": wanted.pool,
        "cpu": to_cores(result.service.cpu),
        "memory": result.service.memory,
        "resources": wanted.resources,
        "fit": result.fit,
        "fit_redundant": result.redundant,
        "by": label,
        "limits": [{"rule": rule, "hosts": hosts} for rule, hosts in result.limits],
        "limiting_loss": result.limiting_loss or None,
        "blocker": result.blocker or None,
        "warnings": result.warnings + _unreserved_warnings(result.unreserved),
    }


def check_report(
    snapshot: Snapshot,
    now: float,
    lose: str,
    time_limit: float,
    control_plane: ControlPlane = UNKNOWN_CONTROL_PLANE,
) -> api.CheckResult:
    result = redundancy_check.check(snapshot, now, lose, time_limit, control_plane)
    unplaced = [
        (assignment.service, assignment.index)
        for failure in result.failures
        for assignment in failure.reasons
    ]
    notes = pinned_by_data_notes(snapshot, unplaced) + disposable_data_notes(snapshot)
    notes += _overload_warnings(result.overloads, lose)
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
                    {
                        **slot_row(assignment.service, assignment.index),
                        "host": assignment.host,
                        "reason": reason,
                    }
                    for assignment, reason in failure.reasons.items()
                ],
            }
            for failure in result.failures
        ],
        "overloads": [{"lose": e.lose, "instances": e.instances} for e in result.overloads],
        "unreserved": sum(result.unreserved.values()),
        "warnings": result.warnings + notes + _unreserved_warnings(result.unreserved),
    }


def _overload_warnings(overloads: list[Overload], label: str) -> list[str]:
    """Returns one warning, which names the worst loss first."""
    if not overloads:
        return []
    worst_first = sorted(overloads, key=lambda each: -each.instances)
    worst, *others = (e.lose if label == BY_HOST else f"{label}={e.lose}" for e in worst_first)
    instances = counted(worst_first[0].instances, "instance")
    text = f"by estimates, {instances} would overload the other hosts after losing {worst}"
    return [f"{text} (likewise {format_list(others)})" if others else text]


def _unreserved_warnings(counts: dict[str, int]) -> list[str]:
    if not counts:
        return []
    return [
        f"no memory is reserved for {format_list(list(counts))}, so the hosts may be fuller "
        "than they look; set `memory` (a limit reserves nothing), or the pool's `size.default`"
    ]


def _make_service_of_size(snapshot: Snapshot, request: CapacityRequest) -> Service:
    """Returns an imaginary service of this size, whose instances `capacity` can count."""
    service = Service(
        _IMAGINARY_SERVICE,
        revision=revision_of(Task()),
        cpu=_parse_amount("cpu", parse_cpu, request.cpu),
        memory=_parse_amount("memory", parse_size, request.memory),
        resources=without_zeros(parsed_field("resource", parse_resources, request.resources)),
        pool=DEFAULT_POOL if request.pool is None else request.pool,
    )
    if not (service.cpu or service.memory or service.resources):
        raise BadInput("name a service, or give a size above 0, such as --memory 2G")
    if unknown := find_unknown_names(Inventory(snapshot), service):
        raise NotFound(str(unknown[0]))
    return service


def _parse_amount(name: str, parse: Callable[[str], int], text: str | None) -> int:
    return 0 if text is None else parsed_field(name, parse, text)
