import json
from dataclasses import replace
from typing import get_args

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from serviced_sched.formats.load import load_definitions, load_snapshot
from serviced_sched.formats.native.inventory import needs_claims
from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.formats.native.write import definitions_document, snapshot_document, to_yaml
from serviced_sched.formats.native.yaml_text import parse_yaml
from serviced_sched.model import task
from serviced_sched.model.assignment import Assignment, Goal, HostAssignments, Mark
from serviced_sched.model.cluster import Settings
from serviced_sched.model.container_options import (
    BlockIo,
    ContainerOptions,
    DeviceRate,
    Hook,
    Logging,
)
from serviced_sched.model.definitions import Definitions
from serviced_sched.model.devices import Device, DeviceRequest
from serviced_sched.model.host import Cordon, Host, Pool, Size
from serviced_sched.model.job import QUEUED, Job, JobKind, JobStatus, Move, Obstacle
from serviced_sched.model.report import (
    NOT_REPORTED,
    AssignmentReport,
    Endpoint,
    Health,
    HostReport,
    Phase,
)
from serviced_sched.model.service import (
    Affinity,
    FailureAction,
    Order,
    Service,
    Spread,
    UpdatePolicy,
)
from serviced_sched.model.snapshot import Snapshot, version_key
from serviced_sched.model.storage import Datastore, VolumeId, VolumeRecord
from serviced_sched.model.supervision import ImageCheck, Permit, PermitKind

AWKWARD = ["", "no", "null", "~", "<<", "x-a", "1.10", "22:22", "a: b", "a #b", " a\n", "a\n\n"]
texts = (
    st.sampled_from(AWKWARD)
    | st.text("a \t\n\r\x85\u2028\ufeff\xa0'\"\\#:-,[{😀")
    | st.text(st.characters(codec="utf-8", exclude_characters="\0"))
)
names = st.sampled_from(["a", "a-b", "no", "null", "010", "1e3", "x-a", "default"])
words = st.lists(texts, max_size=3).map(tuple)
pairs = st.dictionaries(texts.filter(lambda key: key.strip() and "=" not in key), texts, max_size=2)
amounts = st.integers(0, 10**9)
seconds = st.integers(1, 10**12).map(lambda microseconds: microseconds / 10**6)
times = st.floats(0, 2e9)
numbers = st.integers(1, 65535)


def build_with(kind, required=None, **optional):
    keys = st.fixed_dictionaries(required or {}, optional=optional)
    return keys.map(lambda given: kind(**given))


def short_tuples(items, by=None):
    return st.lists(items, max_size=3, unique_by=by).map(tuple)


def members(literal):
    return st.sampled_from(get_args(literal))


def path(folder):
    return texts.map(lambda text: f"/{folder}{text.replace('/', '')}")


ports = build_with(
    task.Port,
    {"target": numbers},
    published=numbers,
    protocol=members(task.Protocol),
    host_ip=st.sampled_from(["127.0.0.1", "::1"]),
)
RECORDS = (
    VolumeRecord(VolumeId("a", "bind", "/srv/a"), (("a.x", 0), ("a.y", 2)), mount_point="/srv"),
    VolumeRecord(VolumeId("a", "disk", "data", True, 0, "gone"), (("a.gone", 0),), datastore="nfs"),
    VolumeRecord(VolumeId("a", "disk", "data", True, 1, "gone"), datastore="nfs", location="b.1.d"),
    VolumeRecord(VolumeId("a", "docker", "old"), external=True, exists=True, adopted=True),
    VolumeRecord(VolumeId("a", "volume", "x", True, 3), target="/x", from_image=True),
)
volumes = st.builds(
    task.Volume, st.just("volume"), names, path("v"), st.booleans(), st.booleans()
) | st.builds(task.Volume, st.just("bind"), path("host"), path("v"), st.booleans())
requirements = st.sampled_from(["zone != c and disk = ssd", "name in [a, 'b c']"])
sized = build_with(
    task.Volume,
    {"type": st.just("volume"), "source": st.just("sized"), "target": path("s"), "size": numbers},
    requires=requirements,
    rank=st.sampled_from(["packing", "free / size", "1"]),
)
requests = build_with(
    DeviceRequest,
    {"kind": names},
    count=st.integers(1, 8),
    share=st.integers(1, 1000),
    models=short_tuples(texts, str),
    options=st.just((("a", "b"),)),
)
host_devices = build_with(
    Device,
    {
        "id": st.sampled_from(["gpu0", "gpu1", "fpga0", "7"]),
        "kind": st.sampled_from(["gpu", "fpga"]),
    },
    model=texts,
    path=path("dev"),
    cdi=st.just("vendor.com/fpga=0"),
)
scope = {"per": names, "soft": st.booleans()}
affinities = short_tuples(
    build_with(Affinity, {"service": names | st.just("a.b")}, **scope)
    | build_with(Affinity, {"tag": names}, **scope),
    repr,
)
configs = st.builds(task.ConfigFile, path("c"), texts, st.integers(0, 0o7777), amounts, amounts)
timing = {"interval": seconds, "timeout": seconds, "retries": numbers, "start_period": seconds}
checks = (
    build_with(task.HealthCheck, {"test": words.map(lambda rest: ("NONE", *rest))}, **timing)
    | build_with(task.HealthCheck, {"http": st.builds(task.HttpCheck, numbers, st.just("/a?b#c"))})
    | build_with(task.HealthCheck, {"tcp": numbers}, **timing)
)
hooks = short_tuples(
    build_with(Hook, {"command": words.map(lambda rest: ("sh", *rest))}, environment=pairs), repr
)
container_options = build_with(
    ContainerOptions,
    hostname=st.just("rabbit"),
    dns=st.just(("10.0.0.2", "fd00::2")),
    logging=build_with(Logging, driver=names, options=pairs),
    mem_swappiness=st.integers(0, 100),
    memswap_limit=st.just(-1),
    blkio_config=build_with(
        BlockIo, device_read_bps=short_tuples(st.builds(DeviceRate, path("dev"), numbers))
    ),
    pre_stop=hooks,
)


def with_needed_image(drawn):
    """Adds an image if the task uses keys that are refused for a plain process."""
    read_only = any(volume.read_only for volume in drawn.volumes)
    if not (drawn.limits or read_only or drawn.container != ContainerOptions()):
        return drawn
    return structs.replace(drawn, image="nginx", command=("nginx",), entrypoint=None)


tasks = build_with(
    task.Task,
    command=texts | words,
    entrypoint=texts | words,
    environment=pairs,
    user=texts,
    working_dir=path("w"),
    labels=pairs,
    limits=st.builds(task.Limits, st.integers(10, 10**6), st.just(2**30), amounts),
    ports=short_tuples(ports, lambda port: port.published),
    volumes=short_tuples(volumes, lambda volume: volume.target) | st.tuples(sized),
    devices=short_tuples(requests, lambda request: request.kind),
    configs=short_tuples(configs, lambda config: config.target),
    healthcheck=checks,
    stop_signal=st.just("SIGINT"),
    stop_grace_period=seconds,
    init=st.booleans(),
    pull_policy=members(task.PullPolicy),
    templated=st.booleans(),
    container=container_options,
).map(with_needed_image) | st.just(task.Task(image="nginx:1.27", command="nginx -g 'daemon off;'"))
policies = build_with(
    UpdatePolicy,
    parallelism=st.integers(0, 9),
    order=members(Order),
    monitor=seconds,
    delay=seconds,
    deadline=seconds | st.just(0.0),
    failure_action=members(FailureAction),
    max_failure_ratio=st.floats(0, 1),
)


def usable_health_settings(service):
    """Returns only the health settings that can take effect with the service's task."""
    runs = service.task
    timings = (
        service.image_check if runs.image and not (runs.healthcheck or runs.one_shot) else None
    )
    return {
        "image_check": timings,
        "restart_unhealthy": service.restart_unhealthy and bool(timings or runs.healthcheck),
        "completes": service.completes and not runs.one_shot,
    }


services = build_with(
    Service,
    {"name": names, "task": tasks},
    app=names,
    instances=st.integers(0, 9),
    min_instances=st.just(1),
    max_instances=st.just(9),
    cpu=amounts,
    memory=amounts,
    resources=st.dictionaries(names, st.integers(1, 10**12)),
    strategy=st.sampled_from(["pack", "Custom"]),
    pool=names,
    host=names,
    oversubscribe=st.booleans(),
    priority=st.integers(-5, 5),
    disposable_data=st.booleans(),
    strategy_options=pairs,
    requires=requirements,
    tags=short_tuples(names, str),
    affinity=affinities,
    anti_affinity=affinities,
    max_per_host=numbers,
    spread=short_tuples(
        build_with(Spread, {"label": names}, max_skew=numbers), lambda spread: spread.label
    ),
    burst=st.booleans(),
    gang=st.booleans(),
    standby=st.booleans(),
    movable=st.booleans(),
    update_config=policies,
    min_available=st.integers(0, 9) | st.integers(0, 100).map("{}%".format),
    launch=st.just("manual"),
    start_level=amounts,
    depends_on=short_tuples(names, str),
    image_check=build_with(ImageCheck, interval=seconds, retries=numbers),
    restart_unhealthy=st.booleans(),
    completes=st.booleans(),
    change_options=st.just(("restartAllOnInstanceChanged",)),
    unexpanded=words,
    state=st.sampled_from(["paused", "stopped"]),
).map(
    lambda service: structs.replace(
        service,
        revision=task.revision_of(service.task),
        standby=service.standby and not (service.host or service.has_local_mount),
        start_only=service.depends_on[1:],
        restarts_with=service.depends_on[2:],
        **usable_health_settings(service),
    )
)
ratios = st.floats(1e-6, 1000)
pools = build_with(
    Pool,
    {"name": names},
    grace=seconds,
    cpu_overcommit=ratios,
    memory_overcommit=ratios,
    strategy_options=pairs,
    labels=pairs,
    max_instances_per_host=st.integers(1, 2000),
    min_size=st.just(Size(cpu=100)),
    default_size=st.just(Size(250, 2**20)),
    max_size=st.just(Size(memory=2**30)),
    redundancy=st.sampled_from(["host", "zone"]),
    failure_domains=short_tuples(names, str),
    make_room=st.booleans(),
    preempt=st.booleans(),
    **dict.fromkeys(["considered_per_cycle", "placed_per_cycle", "starting_per_host"], amounts),
)
datastores = build_with(
    Datastore,
    {"name": names, "path": path("mnt"), "size": amounts},
    shared=st.booleans(),
    hosts=requirements,
    labels=pairs,
)
hosts = build_with(
    Host,
    {"name": names},
    **dict.fromkeys(["cpu", "memory", "reserve_cpu", "reserve_memory"], amounts),
    pool=names,
    labels=pairs,
    runtimes=short_tuples(members(task.RuntimeName), str),
    faults=st.dictionaries(members(task.RuntimeName), texts),
    pressure=st.dictionaries(st.sampled_from(["memory", "disk"]), texts),
    address=texts,
    devices=short_tuples(host_devices, lambda device: device.id),
    resources=st.dictionaries(names, amounts),
    burst=st.booleans(),
    unreachable_since=times,
    cordon=st.builds(Cordon, st.just(""), times, st.booleans()),
).map(lambda h: structs.replace(h, cordon=h.cordon and structs.replace(h.cordon, host=h.name)))
reports = build_with(
    AssignmentReport,
    phase=members(Phase),
    health=members(Health),
    ready=st.booleans(),
    container=texts,
    endpoints=short_tuples(st.builds(Endpoint, numbers, numbers)),
    started_at=times,
    restarts=amounts,
    failures=amounts,
    exit_code=st.integers(-64, 255),
    oom_killed=st.booleans(),
    next_try=times,
    message=texts,
    ready_at=times,
    turned_unhealthy=st.booleans(),
    crashed_at=times,
    waiting_since=times,
)
cluster_settings = build_with(
    Settings,
    auto_rebalance=st.booleans(),
    rebalance_gain=st.floats(0, 9),
    rebalance_settle=seconds,
    rebalance_moves=numbers,
)
statuses = build_with(
    JobStatus,
    state=st.just("running"),
    started=times,
    progressed=times,
    done=amounts,
    total=amounts,
    message=texts,
    stalled=st.booleans(),
    blocked=short_tuples(st.builds(Obstacle, st.just("a.b"), amounts, texts)),
    skipped=st.dictionaries(amounts, texts, max_size=2),
    waivers=words,
)


def jobs_of(service, host, job_id):
    moves = st.builds(Move, st.just("a.gone"), amounts, names, amounts, names | st.just(""))
    return build_with(
        lambda **keys: Job(id=job_id, host=host, service=service.key, **keys),
        {"kind": members(JobKind), "revision": st.sampled_from([service.revision, "012e45"])},
        submitted=times,
        reason=texts,
        cancelled=st.booleans(),
        moves=short_tuples(moves),
        ignore_soft=st.booleans(),
        previous=texts,
    )


@st.composite
def definitions(draw):
    chosen = draw(short_tuples(services, lambda service: service.key))
    return Definitions(
        services=chosen,
        pools=draw(short_tuples(pools, lambda pool: pool.name)),
        datastores=draw(short_tuples(datastores, lambda store: store.name)),
        apps=draw(st.frozensets(names)) | {service.app for service in chosen},
        uncounted=frozenset(s.key for s in chosen if s.instances == 1 and draw(st.booleans())),
    )


def assignments_of(service, host, serial):
    return build_with(
        lambda **keys: Assignment(
            service.key, host=host, serial=serial, supervision=service.supervision, **keys
        ),
        {
            "index": st.integers(0, 2),
            "revision": st.sampled_from([service.revision, "0123456789012e45"]),
            "claims": st.none() | (words if needs_claims(service) else words.filter(bool)),
        },
        restarts=st.just(-1),
        goal=members(Goal),
        since=amounts,
        marks=short_tuples(members(Mark)),
        why=texts,
        permit=st.builds(Permit, members(PermitKind), times, times),
        completed=st.booleans(),
    )


@st.composite
def snapshots(draw):
    wanted = draw(definitions())
    snapshot = Snapshot(pools={pool.name: pool for pool in wanted.pools})
    snapshot.datastores = {store.name: store for store in wanted.datastores}
    for order, service in enumerate(wanted.services):
        state = draw(st.sampled_from([service.state, "removed"]))
        snapshot.services[service.key] = structs.replace(
            service,
            order=order,
            state=state,
            state_since=draw(times),
            version=draw(st.integers(1, 3)),
            applied=draw(times),
            restores=draw(st.integers(0, 2)),
            cause=draw(texts),
        )
    for host in draw(short_tuples(hosts, lambda host: host.name)):
        numbered = enumerate(wanted.services, draw(numbers))
        assignments = tuple(draw(assignments_of(service, host.name, n)) for n, service in numbered)
        on_host = HostAssignments(
            next_serial=assignments[-1].serial + 1 if assignments else 1,
            assignments=assignments,
            homes=draw(st.sampled_from([(), (("a.gone", 0), ("a.gone", 1))])),
            volumes=draw(st.sampled_from([(), RECORDS])),
            lost=not host.reachable and draw(st.booleans()),
        )
        reported = {
            c.serial: report for c in assignments if (report := draw(reports)) != NOT_REPORTED
        }
        snapshot.hosts[host.name] = host
        if on_host != HostAssignments():
            snapshot.host_assignments[host.name] = on_host
        if (report := HostReport(reported, draw(st.floats(0, 1)))) != HostReport():
            snapshot.reports[host.name] = report
    snapshot.settings = draw(cluster_settings)
    for n, service in enumerate(snapshot.services.values()):
        if measured := draw(st.none() | st.builds(Size, amounts, amounts)):
            snapshot.estimates[service.key] = measured
        if service.version > 1:
            earlier = structs.replace(service, version=1, order=0, cpu=draw(amounts))
            snapshot.history[version_key(service.key, 1)] = earlier
        for host in list(snapshot.hosts)[:1]:
            job = draw(jobs_of(service, host, f"{draw(st.sampled_from(['', 'a']))}{n}"))
            snapshot.jobs[job.id] = job
            if (status := draw(statuses)) != QUEUED:
                snapshot.progress[job.id] = status
    return snapshot


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")

    def saved(document):
        (folder / "a.yaml").write_bytes(to_yaml(document).encode())
        (folder / "a.json").write_text(json.dumps(document))
        return folder / "a.yaml", folder / "a.json"

    return saved


@given(definitions())
def test_definitions_read_back_the_same(saved, original):
    document = definitions_document(original)
    from_files = [load_definitions([file])[0] for file in saved(document)]
    for result in (parse_definitions(document), *from_files):
        assert replace(result, origins={}) == original


@given(snapshots(), times)
def test_snapshots_read_back_the_same(saved, original, now):
    for file in saved(snapshot_document(original, now)):
        assert load_snapshot(file)[:2] == (original, now)


@settings(max_examples=500)
@given(texts, texts)
def test_written_text_means_the_same_to_an_ordinary_yaml_reader(key, text):
    document = {"services": [{key: text}], "hosts": [{key: text}]}
    written = to_yaml(document)
    assert yaml.safe_load(written) == parse_yaml(written, "a.yaml").tree == document


def test_a_live_snapshot_is_written_sorted_with_only_what_matters():
    ported = task.Task(ports=(task.Port(80, 80),))
    assignments = (
        Assignment("a-b.web", 0, "h", 1, "", restarts=3),
        Assignment("a.web", 0, "h", 2, ""),
    )
    snapshot = Snapshot(
        hosts={"h": Host("h")},
        services={"a-b.web": Service("web", "a-b", ported), "a.web": Service("web", "a")},
        host_assignments={"h": HostAssignments(assignments=assignments)},
    )
    common = {"service": "web", "index": 0, "host": "h", "status": {"phase": "assigned"}}
    assert snapshot_document(snapshot, 0)["placements"] == [
        {"app": "a", "serial": 2, **common},
        {"app": "a-b", "serial": 1, "restart_due": True, "claims": [], **common},
    ]
