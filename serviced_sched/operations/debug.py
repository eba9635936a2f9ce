"""Decides whether a token may enter an instance, and which one, and records that it did."""

from hashlib import sha256
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.model import debug
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.cluster import Member
from serviced_sched.model.errors import BadInput, Blocked, NotFound, Unreachable
from serviced_sched.model.events import Event, EventPage
from serviced_sched.model.quoted_output import RAN_PROGRAM
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.task import Task
from serviced_sched.operations.operation import Change, ClusterView, CommandRequest, command
from serviced_sched.operations.permissions import check_may_enter
from serviced_sched.operations.service_lookup import find_service
from serviced_sched.operations.visibility import resolve_name
from serviced_sched.store import event_log, layout, records
from serviced_sched.store.interface import Store

_PROGRAM_LENGTH = 100


class Entry(CommandRequest, frozen=True, kw_only=True):
    request: debug.Exec | debug.Forward
    key: str  # random, and new for each session


class Admission(NamedTuple):
    """An order, and the agent that is to carry it out."""

    order: debug.Order
    worker: Member


@command("operator", per_app=True)
def enter_instance(cluster: ClusterView, entry: Entry) -> Change[Admission]:
    """Admits an `exec` or a `port-forward`. It stores only the event."""
    request = entry.request
    service = find_service(cluster.snapshot, resolve_name(cluster, request.service))
    assignment = _choose_instance(cluster, service, request.index)
    task = cluster.snapshot.task_of(assignment)
    check_may_enter(cluster.token, cluster.snapshot, service, task)
    if isinstance(request, debug.Forward):
        _check_ports(service, task, request.ports)
        kind, message = "forward", f"forwarded port {', '.join(map(str, request.ports))}"
    else:
        kind, message = "exec", describe_command(request)
        if not request.command:
            raise BadInput("there is no command to run; give one after --, as in `-- sh`")
    admission = _admit(cluster, service, assignment, request, entry.key)
    event = Event(cluster.now, kind, message, service.key, assignment.index, assignment.host)
    ticket = _ticket(entry.key, assignment.host, admission.worker.url)
    return Change(admission, events=[replace(event, ticket=ticket)], is_audited=True)


def describe_command(request: debug.CommandSettings) -> str:
    """Names only the program, since arguments and variables often hold passwords."""
    program = next(iter("".join(request.command[:1]).split()), "").partition("=")[0]
    as_user = f", as {request.user}" if request.user else ""
    return f"{RAN_PROGRAM}: {program[:_PROGRAM_LENGTH]}{as_user}"


def is_order_stored(store: Store, key: str, host: str, url: str) -> bool:
    """Returns whether an event admits an order with this key, for this agent.

    Hosts that have not joined can read each other's secrets, and cannot tell a scheduler from a
    worker. But only a scheduler can store an event.
    """
    ticket = _ticket(key, host, url).encode()
    keys = (records.EVENTS.key(f"operator-{number}") for number in range(event_log.PAGES))
    pages = (record.data for record in store.read(keys).values() if ticket in record.data)
    events = (event for page in pages for event in layout.decode(page, EventPage).events)
    return any(event.ticket.encode() == ticket for event in events)


def _ticket(key: str, host: str, url: str) -> str:
    """It covers the address, so a key that a forged address has attracted is of no use."""
    return sha256(f"{key} {host} {url}".encode()).hexdigest()[:32]


def _admit(
    cluster: ClusterView,
    service: Service,
    assignment: Assignment,
    request: debug.Exec | debug.Forward,
    key: str,
) -> Admission:
    if not (worker := cluster.cache.agents.get(assignment.host)):
        raise Unreachable(f"host {assignment.host} is unreachable")
    answer = debug.Started(service.app, service.name, assignment.index, assignment.host)
    return Admission(debug.Order(assignment.serial, request, answer, key), worker)


def _choose_instance(cluster: ClusterView, service: Service, index: int | None) -> Assignment:
    """Returns the running instance with the lowest index, and prefers one that is in service."""
    snapshot = cluster.snapshot
    found = [
        each
        for each in snapshot.assignments()
        if each.service == service.key and index in (None, each.index) and not each.is_dormant
    ]
    name = service.key if index is None else f"{service.key}/{index}"
    if not found and index and (service.instances == PER_HOST or index >= service.instances):
        raise NotFound(f"there is no instance {name}; `ps {service.key}` lists them")
    running = [each for each in found if snapshot.report(each).phase == "running"]
    if not running:
        raise Blocked(
            f"{name} is not running; `ps {service.key}` says why, and `run` starts a container "
            "with its settings"
        )
    return min(
        running,
        key=lambda each: (
            each.host not in cluster.cache.agents,
            not each.is_active,
            not snapshot.report(each).ready,
            each.index,
        ),
    )


def _check_ports(service: Service, task: Task | None, ports: tuple[int, ...]) -> None:
    """On its host's network, only the ports that an instance lists are known to be its own."""
    if task and task.needs_address:
        return
    if task and task.network_mode == "none":
        raise Blocked(f"{service.key} has no network, so it has no port to forward")
    listed = {port.target for port in task.ports if port.protocol == "tcp"} if task else set()
    if unlisted := sorted(set(ports) - listed):
        raise Blocked(
            f"{service.key} may share its host's network, so only its own `ports` are forwarded, "
            f"and {unlisted[0]} is not among them"
        )
