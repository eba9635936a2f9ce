"""Decides whether a token may open a debugging session, and in which container, and records it."""

from hashlib import sha256
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.model import debug
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.cluster import Member
from serviced_sched.model.errors import BadInput, Blocked, NotFound, Unreachable
from serviced_sched.model.events import Event, EventPage
from serviced_sched.model.placeholders import fill
from serviced_sched.model.quoted_output import RAN_PROGRAM
from serviced_sched.model.service import PER_HOST, Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import Task
from serviced_sched.operations.operation import Change, ClusterView, CommandRequest, command
from serviced_sched.operations.permissions import check_may_enter
from serviced_sched.operations.runs import new_one_off
from serviced_sched.operations.service_lookup import find_definition, find_service
from serviced_sched.operations.visibility import resolve_name
from serviced_sched.planning.runs.applied import cancelled
from serviced_sched.planning.runs.derive import Overrides
from serviced_sched.store import event_log, layout, records
from serviced_sched.store.interface import Store

_PROGRAM_LENGTH = 100
_SHELL = ("/bin/sh", "-c")


class Entry(CommandRequest, frozen=True, kw_only=True):
    request: debug.Exec | debug.Run | debug.Forward
    key: str  # random, and new for each session
    run_id: str = ""  # the one-off run that a `Run` has started


class Admission(NamedTuple):
    """An order, and the agent that is to carry it out."""

    order: debug.Order | debug.VolumeOrder
    worker: Member


class OneOff(NamedTuple):
    run_id: str
    place: debug.Started | None = None  # Only a dry run says where it would go.


@command("operator", per_app=True)
def enter_instance(cluster: ClusterView, entry: Entry) -> Change[Admission]:
    """Admits a session to a container that runs. It stores only the event."""
    snapshot, request = cluster.snapshot, entry.request
    service = find_service(snapshot, resolve_name(cluster, entry.run_id or request.service))
    if isinstance(request, debug.Run):
        assignment = _one_off_container(snapshot, service)
    else:
        assignment = _choose_instance(cluster, service, request.index)
    task = snapshot.task_of(assignment)
    check_may_enter(cluster.token, snapshot, service, task)
    match request:
        case debug.Forward():
            _check_ports(service, task, request.ports)
            kind, message = "forward", f"forwarded port {', '.join(map(str, request.ports))}"
        case debug.Exec():
            kind, message = "exec", _describe_command(request)
            request = replace(request, command=_words_of(request, service, assignment.index))
            if not request.command:
                raise BadInput("there is no command to run; give one after --, as in `-- sh`")
        case debug.Run():
            kind, message = "exec", "was attached to"

    if not (worker := cluster.cache.agents.get(assignment.host)):
        raise Unreachable(f"host {assignment.host} is unreachable")
    answer = debug.Started(service.app, service.name, assignment.index, assignment.host)
    ticket = ticket_for(entry.key, assignment.host, worker)
    event = Event(cluster.now, kind, message, service.key, assignment.index, assignment.host)
    return Change(
        Admission(debug.Order(assignment.serial, request, answer, entry.key), worker),
        events=[replace(event, ticket=ticket)],
        is_audited=bool(ticket) or not entry.run_id,  # A one-off run has had its event.
    )


@command("operator", per_app=True)
def start_attached(cluster: ClusterView, entry: Entry) -> Change[OneOff]:
    """Starts the one-off run of a `Run`. Its container keeps its streams for the session."""
    snapshot, request = cluster.snapshot, entry.request
    assert isinstance(request, debug.Run)
    service = find_definition(snapshot, resolve_name(cluster, request.service))
    check_may_enter(cluster.token, snapshot, service, service.task)
    if not service.task.image:
        raise Blocked(f"{service.key} has no image, and `run` starts only containers; use `exec`")
    overrides = Overrides(
        _words_of(request, service, 0) or None,
        request.entrypoint,
        request.environment,
        request.user,
        request.working_dir,
        stdin=True,
        tty=bool(request.terminal),
        no_deps=request.no_deps,
    )
    task = replace(service.task, attached=True, terminal=request.terminal)
    derived = new_one_off(cluster, replace(service, task=task), overrides, detach=False)
    if entry.dry_run:
        return Change(OneOff(derived.key, _preview_place(cluster, derived)))
    assert derived.run
    message = f"run {derived.run.number} was requested as a one-off"
    if request.action or request.command:
        message += f", and {_describe_command(request)}"
    return Change(OneOff(derived.key), [derived], [Event(cluster.now, "run", message, service.key)])


@command("admin")
def end_attached(cluster: ClusterView, entry: Entry) -> Change[None]:
    """Removes a one-off run after its session. The agent asks, since the token may be revoked."""
    service = cluster.snapshot.services.get(entry.run_id)
    if not (service and service.run) or service.run.ending:
        return Change(None)
    return Change(None, [cancelled(service, "as its client has gone")], is_logged=False)


def is_order_stored(store: Store, key: str, host: str, url: str) -> bool:
    """Returns whether an event admits an order with this key, for this agent.

    Hosts that have not joined can read each other's secrets, and cannot tell a scheduler from a
    worker. But only a scheduler can store an event.
    """
    ticket = _ticket(key, host, url)
    keys = (records.EVENTS.key(f"operator-{number}") for number in range(event_log.PAGES))
    pages = (record.data for record in store.read(keys).values() if ticket.encode() in record.data)
    events = (event for page in pages for event in layout.decode(page, EventPage).events)
    return any(event.ticket == ticket for event in events)


def ticket_for(key: str, host: str, worker: Member) -> str:
    """Returns what the session's event must hold for `is_order_stored`, if the worker asks that."""
    return "" if worker.has_identity else _ticket(key, host, worker.url)


def _ticket(key: str, host: str, url: str) -> str:
    """It covers the address, so a key that a forged address has attracted is of no use."""
    return sha256(f"{key} {host} {url}".encode()).hexdigest()[:32]


def _describe_command(request: debug.CommandSettings) -> str:
    """Names only the program, since arguments and variables often hold passwords."""
    if request.action:
        return f"ran action {request.action}"
    program = next(iter("".join(request.command[:1]).split()), "").partition("=")[0]
    as_user = f", as {request.user}" if request.user else ""
    return f"{RAN_PROGRAM}: {program[:_PROGRAM_LENGTH]}{as_user}"


def _words_of(request: debug.CommandSettings, service: Service, index: int) -> tuple[str, ...]:
    """Returns the program and its arguments. An action's come before those of the request."""
    if not request.action:
        return request.command
    if not (action := service.actions.get(request.action)):
        known = f"it has {', '.join(sorted(service.actions))}" if service.actions else "it has none"
        raise NotFound(f"{service.key} has no action named {request.action!r}; {known}")
    words = (action,) if isinstance(action, str) else action
    if service.task.templated:
        words = tuple(fill(word, index) for word in words)
    if isinstance(action, str):
        script = f'{words[0].rstrip()} "$@"' if request.command else words[0]
        words = (*_SHELL, script, request.action)
    return (*words, *request.command)


def _assignments_of(snapshot: Snapshot, service: Service) -> list[Assignment]:
    found = (each for each in snapshot.assignments() if each.service == service.key)
    return [each for each in found if not each.is_dormant]


def _choose_instance(cluster: ClusterView, service: Service, index: int | None) -> Assignment:
    """Returns the running instance with the lowest index, and prefers one that is in service."""
    snapshot = cluster.snapshot
    found = [each for each in _assignments_of(snapshot, service) if index in (None, each.index)]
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


def _one_off_container(snapshot: Snapshot, run: Service) -> Assignment:
    started = (each for each in _assignments_of(snapshot, run) if snapshot.report(each).started_at)
    if not (assignment := next(started, None)):
        raise Blocked(f"the container of {run.key} is gone; `runs show {run.key}` says why")
    return assignment


def _preview_place(cluster: ClusterView, run: Service) -> debug.Started:
    snapshot = cluster.snapshot.fork()
    snapshot.set_service(run)
    actions = preview(snapshot, cluster.now).actions
    if not (host := next((each.host for each in actions if each.service == run.key), "")):
        raise Blocked(f"a one-off run would have to wait; `explain {run.parent}` may say why")
    return debug.Started(run.app, run.name, 0, host)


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
