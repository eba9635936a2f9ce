"""A fixed set of clusters that between them exercise every part of the planner."""

from random import Random

from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.model.host import Cordon, Pool
from serviced_sched.model.job import Job
from serviced_sched.model.service import UpdatePolicy
from serviced_sched.model.task import Port, Task, revision_of
from tests.support.builders import G, cluster, host, service
from tests.support.random_clusters import (
    STRATEGIES,
    granted_cluster,
    networked_cluster,
    random_cluster,
)

NOW = 1000.0


def seeded_clusters():
    """Yields a name and a snapshot."""
    for strategy in (*STRATEGIES, "min-variance"):
        yield f"strategy-{strategy}", _uneven(Random(strategy), strategy)
    for name, make, count in (
        ("mixed", random_cluster, 12),
        ("granted", granted_cluster, 6),
        ("networked", networked_cluster, 3),
        ("dependencies", _with_dependencies, 3),
        ("update", _updating, 5),
        ("drain", _draining, 4),
        ("lost", _with_lost_host, 4),
        ("make-room", lambda draw: _crowded(draw, make_room=True), 3),
        ("preempt", lambda draw: _crowded(draw, preempt=True), 3),
        ("standby", _with_standbys, 3),
        ("redundant", _requiring_redundancy, 4),
    ):
        for seed in range(count):
            yield f"{name}-{seed}", make(Random(f"{name}-{seed}"))


def _uneven(draw, strategy="", pool=None, **fields):
    hosts = [
        host(name, cpu=draw.choice([4000, 8000]), memory=draw.choice([8, 12, 16]) * G, labels=zone)
        for name, zone in zip("abcdef", [{"zone": f"z{n % 3}"} for n in range(6)], strict=True)
    ]
    services = [
        service(
            f"s{number}",
            draw.randint(2, 5),
            Task(image="app", ports=(Port(80, 80),) if number == 0 else ()),
            cpu=draw.choice([250, 500, 1500]),
            memory=draw.randint(1, 3) * G,
            strategy=strategy or draw.choice(["balance", "pack", "prefer-separate"]),
            **fields,
        )
        for number in range(5)
    ]
    return cluster(hosts, services, pools=[pool] if pool else [])


def _settled(snapshot):
    outcome = preview(snapshot, NOW).outcome
    outcome.waiting = {}
    return outcome


def _change(snapshot, name, **fields):
    key = f"default.{name}"
    snapshot.services[key] = replace(snapshot.services[key], **fields)


def _busiest_host(snapshot):
    return max(
        sorted(snapshot.host_assignments),
        key=lambda h: len(snapshot.host_assignments[h].assignments),
    )


def _with_dependencies(draw):
    snapshot = _uneven(draw, pool=Pool("default", preempt=True))
    _change(snapshot, "s0", depends_on=("s1",), priority=1)
    _change(snapshot, "s1", depends_on=("s2",), start_only=draw.choice([(), ("s2",)]))
    _change(snapshot, "s3", depends_on=("s4",), priority=2)
    _change(snapshot, "s4", **draw.choice([{"state": "stopped"}, {"start_level": 1}]))
    return snapshot


def _updating(draw):
    snapshot = _settled(draw.choice([_uneven, random_cluster])(draw))
    for number, old in enumerate(list(snapshot.services.values())[:3], 1):
        task = replace(old.task, image="next")
        policy = UpdatePolicy(draw.randint(0, 2), draw.choice(["start-first", "stop-first"]))
        new = replace(old, task=task, revision=revision_of(task), version=2, update_config=policy)
        snapshot.set_service(replace(new, instances=old.instances + draw.randint(-1, 1)))
        snapshot.jobs[str(number)] = Job(
            "rollout",
            str(number),
            NOW,
            service=old.key,
            revision=new.revision,
            previous=old.revision,
        )
    return snapshot


def _draining(draw):
    snapshot = _settled(draw.choice([_uneven, random_cluster])(draw))
    name = _busiest_host(snapshot)
    snapshot.hosts[name] = replace(snapshot.hosts[name], cordon=Cordon(name, NOW))
    snapshot.jobs["1"] = Job("drain", "1", NOW, host=name)
    return snapshot


def _with_lost_host(draw):
    return _lose_busiest_host(_settled(draw.choice([_uneven, random_cluster])(draw)))


def _lose_busiest_host(snapshot):
    name = _busiest_host(snapshot)
    snapshot.hosts[name] = replace(snapshot.hosts[name], unreachable_since=0.0)
    return snapshot


def _crowded(draw, **allowed):
    """Small instances are spread over all hosts, so that the large ones fit nowhere."""
    small = [service(f"s{n}", 4, memory=draw.randint(1, 2) * G, priority=n % 2) for n in range(3)]
    snapshot = _settled(cluster("abcd", small, pools=[Pool("default", **allowed)]))
    large = service("large", draw.randint(1, 2), memory=6 * G, priority=2, order=9)
    snapshot.services[large.key] = replace(large, gang=draw.random() < 0.5)
    return snapshot


def _with_standbys(draw):
    snapshot = _uneven(draw, standby=True)
    return _lose_busiest_host(_settled(snapshot)) if draw.random() < 0.5 else snapshot


def _requiring_redundancy(draw):
    snapshot = _uneven(draw, pool=Pool("default", redundancy=draw.choice(["host", "zone"])))
    _change(snapshot, "s4", instances=14, memory=3 * G)
    return snapshot
