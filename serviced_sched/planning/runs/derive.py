"""Makes the service record of a run from the record of its service."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from serviced_sched.model.names import parent_key, run_number
from serviced_sched.model.placeholders import literal
from serviced_sched.model.run import NO_RUNS, ONE_TASK, Batch, Run
from serviced_sched.model.service import Affinity, Service, as_run
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import RestartPolicy, Task, revision_of


class Overrides(NamedTuple):
    """How a one-off run differs from its service. None and "" keep the service's own."""

    command: Sequence[str] | None = None
    entrypoint: Sequence[str] | None = None
    environment: Mapping[str, str] = {}
    user: str = ""
    working_dir: str = ""
    stdin: bool = False
    tty: bool = False
    no_deps: bool = False  # it does not wait for the service's dependencies


def last_run_numbers(snapshot: Snapshot) -> Counter[str]:
    """Returns the number of each service's latest run, by the service's key."""
    numbers: Counter[str] = Counter()
    for key in (*snapshot.runs, *(k for k, each in snapshot.services.items() if each.run)):
        numbers[parent_key(key)] = max(numbers[parent_key(key)], run_number(key))
    return numbers


def batch_run(service: Service, run: Run) -> Service:
    """Returns the record of one run of a batch service."""
    batch = service.batch
    assert batch
    # A task is never ready, so an ingress port would send it no traffic.
    ports = tuple(port for port in service.task.ports if not port.ingress)
    return _derive(service, run, batch, replace(service.task, ports=ports))


def one_off_run(service: Service, run: Run, overrides: Overrides) -> Service:
    """Returns the record of a one-off run, which can run beside the service's own instances."""
    task = service.task
    text = literal if task.templated else str
    # As in Docker, a new entrypoint discards the command that was written for the old one.
    command = task.command if overrides.entrypoint is None else ()
    task = replace(
        task,
        command=command if overrides.command is None else tuple(map(text, overrides.command)),
        entrypoint=task.entrypoint
        if overrides.entrypoint is None
        else tuple(map(text, overrides.entrypoint)),
        environment=task.environment | {k: text(v) for k, v in overrides.environment.items()},
        user=overrides.user or task.user,
        working_dir=overrides.working_dir or task.working_dir,
        ports=(),
        container=replace(
            task.container,
            hostname="",  # Other containers can look a host name up.
            mac_address="",
            stdin_open=overrides.stdin,
            tty=overrides.tty,
        ),
    )

    def names_others(term: Affinity) -> bool:
        return term.service not in (service.name, service.key) and term.tag not in service.tags

    needed = () if overrides.no_deps else service.depends_on
    return replace(
        _derive(service, run, ONE_TASK, task),
        gang=False,
        tags=(),
        affinity=tuple(filter(names_others, service.affinity)),
        anti_affinity=tuple(filter(names_others, service.anti_affinity)),
        max_per_host=None,
        spread=(),
        depends_on=needed,
        start_only=tuple(name for name in service.start_only if name in needed),
        on_disconnect="replace",  # It is never started twice, so nothing need wait for its host.
    )


def _derive(service: Service, run: Run, batch: Batch, task: Task) -> Service:
    """Returns what all runs have in common. None is sent traffic under its service's names."""
    task = replace(
        task,
        one_shot=True,
        restart_policy=RestartPolicy("none", task.restart_policy.delay),  # The leader retries.
        healthcheck=None,
        stop_delay=0.0,
        labels={k: v for k, v in task.labels.items() if not k.lower().startswith("traefik.")},
        aliases=(),
        networks=tuple(replace(use, aliases=()) for use in task.networks),
    )
    revision, completions = service.work
    run = replace(run, version=service.version, revision=revision, completions=completions)
    return replace(
        as_run(replace(service, batch=batch), run),
        task=task,
        revision=revision_of(task),
        schedule=None,
        cursor=NO_RUNS,
        min_instances=0,
        max_instances=None,
        autoscale=None,
        min_available=0,
        standby=False,
        endpoint_mode="dnsrr",
        image_check=None,
        restart_unhealthy=False,
        completes=False,
        launch="auto",
        restarts_with=(),
        change_options=(),
        state="running",
        state_since=run.created,
        held=False,
        restarts=0,
        version=1,
        applied=run.created,
        restores=0,
        cause="",
        renamed_from="",
    )
