"""Small random clusters that mix every placement rule."""

from msgspec.structs import replace

from serviced_sched.analysis.preview import preview
from serviced_sched.model.access import Grant, Quota
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.cluster import Settings
from serviced_sched.model.container_options import ContainerOptions
from serviced_sched.model.devices import Device, DeviceRequest, device_claim
from serviced_sched.model.host import Pool, Size
from serviced_sched.model.network import NetworkUse
from serviced_sched.model.report import UP_AND_READY, HostReport
from serviced_sched.model.service import Affinity, Spread
from serviced_sched.model.storage import Datastore, VolumeId, VolumeRecord, disk_claim
from serviced_sched.model.task import Port, Task, Volume
from tests.support.builders import G, cluster, host, leave_subnets, networked_host, service
from tests.support.checker import Checker

STRATEGIES = [
    "balance",
    "pack",
    "prefer-separate",
    "require-separate",
    "rank",
    "weighted",
    "least-waste",
]
MEANINGS = {
    "zone = z1": lambda labels: labels.get("zone") == "z1",
    "zone != z1": lambda labels: labels.get("zone") != "z1",
    'zone = "z*"': lambda labels: "zone" in labels,
    "tier == fast": lambda labels: labels.get("tier") == "fast",
    "not (tier = fast)": lambda labels: labels.get("tier") != "fast",
    "zone in (z2, z3)": lambda labels: labels.get("zone") in ("z2", "z3"),
    "tier = fast or (zone = z2 and rack != r1)": lambda labels: (
        labels.get("tier") == "fast" or (labels.get("zone") == "z2" and labels.get("rack") != "r1")
    ),
}
_LABELS = {"zone": ["z1", "z2", "z3"], "rack": ["r1", "r2"], "tier": ["fast", "slow"]}
_DOMAINS = ["host", "zone", "rack"]


def random_cluster(draw):
    names = [f"s{number}" for number in range(draw.randint(2, 5))]
    hosts = [_host(draw, name) for name in "abcdef"[: draw.randint(2, 6)]]
    services = [_service(draw, name, names) for name in names]
    snapshot = cluster(hosts, services, pools=[_pool(draw, "default"), _pool(draw, "other")])
    for name in ["nfs", "ssd", "hdd"][: draw.randint(1, 3)]:
        snapshot.datastores[name] = Datastore(
            name,
            f"/{name}",
            draw.randint(2, 8) * G,
            shared=draw.random() < 0.5,
            hosts=_sometimes(draw, 0.4, list(MEANINGS), ""),
            labels={"tier": draw.choice(_LABELS["tier"])},
        )
    _place_some(draw, snapshot)
    if draw.random() < 0.3:
        _cut_off(snapshot, draw.choice(hosts).name, lost=draw.random() < 0.7)
    return snapshot


def networked_cluster(draw):
    """Returns a cluster in which most hosts have the cluster network, and few subnets are left."""
    names = [f"s{number}" for number in range(draw.randint(2, 4))]
    hosts = [
        (networked_host if draw.random() < 0.85 else host)(name, memory=draw.randint(6, 14) * G)
        for name in "abcde"[: draw.randint(2, 5)]
    ]
    snapshot = cluster(hosts, [_networked_service(draw, name, n) for n, name in enumerate(names)])
    services = dict(snapshot.services)
    for key, each in services.items():
        snapshot.services[key] = replace(each, instances=draw.randint(0, 2))
    snapshot.settings = Settings(brake_hosts=0, network_range="10.9.0.0/24")
    leave_subnets(snapshot, draw.randint(1, 7))
    snapshot = preview(snapshot, 0).outcome
    snapshot.services, snapshot.waiting = services, {}
    if (faulty := draw.choice(hosts)).network and draw.random() < 0.2:
        snapshot.hosts[faulty.name] = replace(faulty, faults={"network": "no nft"})
    return snapshot


def _networked_service(draw, name, number):
    task = Task(
        image=name,
        networks=_sometimes(draw, 0.5, [(NetworkUse("front"),), (NetworkUse("back"),)], ()),
        container=ContainerOptions(hostname=_sometimes(draw, 0.2, [name], "")),
        network_mode=_sometimes(draw, 0.1, ["host"], "bridge"),
        ports=_sometimes(draw, 0.3, [(Port(80, 80 + number, ingress=draw.random() < 0.8),)], ()),
    )
    return service(
        name,
        draw.randint(2, 7),
        task,
        strategy=draw.choice(STRATEGIES),
        priority=draw.choice([0, 0, 1]),
        on_disconnect="replace",
    )


def granted_cluster(draw):
    snapshot, grant = random_cluster(draw), _grant(draw)
    snapshot.grants[grant.app] = grant
    return snapshot


def _grant(draw):
    """Returns a random grant. It is added after the placements, so it may forbid some of them."""
    return Grant(
        draw.choice(["default", "*"]),
        pools=_sometimes(draw, 0.2, [("def*",), ("default", "other")], None),
        hosts=_sometimes(draw, 0.5, [tuple(draw.sample("abcdef", 4))], None),
        datastores=_sometimes(draw, 0.4, [("nfs",), ("ssd", "h*")], None),
        quota=Quota(
            _sometimes(draw, 0.3, [2000, 5000], None),
            _sometimes(draw, 0.3, [4 * G, 9 * G], None),
            _sometimes(draw, 0.3, [1, 3, 6], None),
        ),
    )


def _sometimes(draw, chance, choices, otherwise):
    return draw.choice(choices) if draw.random() < chance else otherwise


def _pool(draw, name):
    return Pool(
        name,
        strategy=draw.choice(STRATEGIES),
        cpu_overcommit=draw.choice([1, 1, 2]),
        memory_overcommit=draw.choice([1, 1, 1.5]),
        labels=_sometimes(draw, 0.4, [{"tier": "fast"}, {"zone": "z1"}], {}),
        max_instances_per_host=_sometimes(draw, 0.2, [2, 3], 100),
        min_size=_sometimes(draw, 0.1, [Size(cpu=500), Size(memory=G)], Size()),
        max_size=_sometimes(draw, 0.1, [Size(cpu=1000), Size(memory=2 * G)], Size()),
        default_size=_sometimes(draw, 0.3, [Size(1000, G), Size(memory=3 * G)], Size()),
        considered_per_cycle=_sometimes(draw, 0.1, [1, 3], 0),
        placed_per_cycle=_sometimes(draw, 0.1, [1, 3], 0),
        starting_per_host=_sometimes(draw, 0.1, [1, 2], 0),
    )


def _host(draw, name):
    kinds = draw.choices(["gpu", "gpu", "gpu", "fpga"], k=draw.randint(0, 4))
    return host(
        name,
        cpu=draw.choice([2000, 4000, 8000]),
        memory=draw.choice([4, 6, 12]) * G,
        reserve_cpu=draw.choice([0, 500]),
        reserve_memory=draw.choice([0, G]),
        pool=_sometimes(draw, 0.1, ["other"], "default"),
        labels={
            key: draw.choice(values) for key, values in _LABELS.items() if draw.random() < 0.85
        },
        runtimes=_sometimes(draw, 0.05, [("process",)], ("docker",)),
        devices=tuple(
            Device(f"{k}{n}", k, draw.choice(["t4", "a10"]), f"/dev/{k}{n}")
            for n, k in enumerate(kinds)
        ),
        burst=draw.random() < 0.15,
    )


def _service(draw, name, names):
    def some(chance, make, keys):
        return tuple(make(key) for key in keys if draw.random() < chance)

    def term(_):
        target = _sometimes(
            draw, 0.3, [{"tag": "x"}, {"tag": "y"}], {"service": draw.choice(names)}
        )
        return Affinity(**target, per=draw.choice(_DOMAINS), soft=draw.random() < 0.25)

    def request(kind):
        count, share = draw.choice([(1, 1000), (2, 1000), (1, 300), (1, 600), (2, 400)])
        models = _sometimes(draw, 0.3, [("t4",)], ())
        return DeviceRequest(kind, count, share, models, every=count == 1 and name == names[0])

    def volume(source):
        requires = _sometimes(draw, 0.3, ["tier == fast", "not (tier = fast)"], "")
        return Volume(
            "volume", source, f"/{source}", size=draw.randint(1, 3) * G, requires=requires
        )

    task = Task(
        image=name,
        ports=some(0.08, lambda number: Port(80, number), [80, 81]),
        devices=some(0.25, request, ["gpu"]) + some(0.05, request, ["fpga"]),
        volumes=some(0.2, volume, ["data", "log"]),
    )
    return service(
        name,
        draw.randint(1, 5),
        task,
        cpu=draw.choice([0, 500, 1000, 2000]),
        memory=draw.choice([0, 1, 1, 2, 3]) * G,
        strategy=_sometimes(draw, 0.7, STRATEGIES, ""),
        pool=_sometimes(draw, 0.05, ["other"], "default"),
        host=_sometimes(draw, 0.05, "ab", ""),
        priority=draw.choice([0, 0, 1]),
        requires=_sometimes(draw, 0.25, list(MEANINGS), ""),
        tags=some(0.3, str, "xy"),
        affinity=some(0.18, term, range(2)),
        anti_affinity=some(0.15, term, range(2)),
        max_per_host=_sometimes(draw, 0.15, [1, 2], None),
        spread=some(
            0.2, lambda label: Spread(label, draw.choice([None, 1, 1, 2])), ["zone", "rack", "host"]
        ),
        burst=draw.random() < 0.4,
        gang=draw.random() < 0.2,
        on_disconnect="replace",  # so that a lost instance with a shared disk is placed too
    )


def _place_some(draw, snapshot):
    """Places some instances. A few of them get no assignment, and leave only their disks."""
    checker = Checker(snapshot, MEANINGS)
    for each in snapshot.services.values():
        for index in range(each.instances):
            if draw.random() > 0.25 or not (places := checker.places(each, index)):
                continue
            new = draw.choice(places)
            checker.add(new)
            document = snapshot.host_assignments[new.host]
            disks = tuple(
                VolumeRecord(
                    VolumeId(each.app, "disk", volume, True, index, each.name),
                    users=((each.key, index),),
                    datastore=store,
                )
                for volume, store in new.stores.items()
            )
            document = replace(document, volumes=document.volumes + disks)
            if draw.random() < 0.75:
                claims = (
                    *(f"port:{port.published}/tcp" for port in each.task.ports),
                    *(device_claim(*pair) for pair in new.devices.items()),
                    *(disk_claim(v, snapshot.datastores[s]) for v, s in new.stores.items()),
                )
                serial = document.next_serial
                assignment = Assignment(
                    each.key, index, new.host, serial, each.revision, claims=claims
                )
                document = replace(
                    document,
                    next_serial=serial + 1,
                    assignments=(*document.assignments, assignment),
                )
            snapshot.host_assignments[new.host] = document
            snapshot.reports[new.host] = HostReport(
                {c.serial: UP_AND_READY for c in document.assignments}
            )


def _cut_off(snapshot, name, lost):
    snapshot.hosts[name] = replace(snapshot.hosts[name], unreachable_since=-999 if lost else -1)
    snapshot.host_assignments[name] = replace(snapshot.host_assignments[name], lost=lost)
