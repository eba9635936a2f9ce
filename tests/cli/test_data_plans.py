"""What plans say about volumes, for definition files that could easily lose data."""

from pathlib import Path

import pytest

FAULTS = Path(__file__).parents[1] / "data/faults"
HOSTS = ("--cluster", FAULTS / "three-hosts.yaml")
SNAPSHOT = ("--cluster", FAULTS / "data-snapshot.yaml")
BINDS = ("--cluster", FAULTS / "bind-data-moves.yaml")


def hosts_of(plan):
    return {(row["service"], row["index"]): row["host"] for row in plan["placements"]}


def test_a_database_stays_with_its_bind_mount_and_check_says_so(machine):
    assert machine.json("rebalance", "--dry-run", *BINDS)["moves"] == []
    drained = machine.json("drain", "a", "--dry-run", *BINDS, status=1)
    assert len(drained["blocked"]) == 2
    assert drained["blocked"][0]["reason"].startswith(
        "its data is on a, but path /srv/orders is a bind mount"
    )
    assert "bind.orders/0  its data is on a" in machine.run("check", *BINDS, status=1).out


def test_volume_list_reads_a_snapshot(machine):
    rows = machine.json("volume", "list", *SNAPSHOT)
    assert [(r["app"], r["name"], r["host"], r["kind"], r["state"]) for r in rows] == [
        ("data", "d", "b", "disk", "in use"),
        ("data", "data", "b", "volume", "in use"),
    ]


def test_services_that_share_a_mount_are_placed_together_and_the_plan_says_why(machine):
    plan = machine.json("plan", FAULTS / "split-shared-mounts.yaml", *HOSTS)
    reasons = {row["service"]: row["reason"] for row in plan["actions"]}
    assert (len(hosts_of(plan)), len(set(hosts_of(plan).values()))) == (3, 1)
    assert "it shares volume media with upload" in reasons["thumbs"]
    assert "it shares path /srv/inbox with upload" in reasons["importer"]


@pytest.mark.parametrize(
    ("override", "count", "hosts"),
    [
        ("services: {}", 4, 1),
        ("volumes: {pg: {x-serviced-sched: {per_instance: true}}}", 4, 3),
        ("services: {db: {deploy: {replicas: 3, placement: {max_replicas_per_node: 1}}}}", 3, 3),
    ],
    ids=["shared", "per instance", "one per host"],
)
def test_replicas_share_a_volume_on_one_host_unless_each_has_its_own(
    machine, override, count, hosts
):
    text = override if override.startswith("services") else f"services: {{db: {{}}}}\n{override}"
    files = [FAULTS / "replicas-share-volume.yaml"]
    files += [machine.write("override.yaml", text)] if hosts > 1 else []
    placed = hosts_of(machine.json("plan", *files, *HOSTS))
    assert (len(placed), len(set(placed.values()))) == (count, hosts)


def test_drivers_and_external_names_reach_the_definition(machine):
    files, db = machine.json("convert", FAULTS / "nfs-external-volume.yaml")["services"]
    options = {"type": "nfs", "o": "addr=nas.example,rw", "device": ":/export/share"}
    assert files["volumes"][0]["driver_opts"] == options
    assert db["volumes"][0].items() >= {"name": "legacy", "external": True}.items()


def test_an_external_volume_is_used_on_a_host_that_has_it(machine):
    hosts = [{"name": name, "cores": 4, "memory": "8G", "volumes": []} for name in "abc"]
    hosts[1]["volumes"] = ["legacy"]
    cluster = machine.write("cluster.json", {"hosts": hosts})
    plan = machine.json("plan", FAULTS / "nfs-external-volume.yaml", "--cluster", cluster)
    assert hosts_of(plan) == {("db", 0): "b", ("files", 0): "a", ("files", 1): "b"}


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("rename", "If db was renamed, add --prune"),
        ("add-size", "volume data has data on b, and with this change"),
        ("datastore-path", "Stop those services and move the files first"),
    ],
)
def test_a_change_that_would_start_on_empty_storage_is_refused_with_its_fix(machine, name, fix):
    assert fix in machine.run("plan", FAULTS / f"{name}.yaml", *SNAPSHOT, status=2).err


def test_a_renamed_service_follows_its_data(machine):
    plan = machine.json("plan", FAULTS / "rename.yaml", "--prune", *SNAPSHOT)
    assert hosts_of(plan) == {("pg", 0): "b"}


def test_a_per_host_instance_is_placed_first(machine):
    plan = machine.json("plan", "--cluster", FAULTS / "per-host-starved.yaml", status=1)
    assert hosts_of(plan)["shipper", 1] == "b"
    assert [row["service"] for row in plan["pending"]] == ["web"]


def test_a_per_host_instance_stops_where_it_no_longer_matches(machine):
    plan = machine.json("plan", "--cluster", FAULTS / "per-host-label-removed.yaml")
    assert hosts_of(plan) == {("gate", 0): "a"}


@pytest.mark.parametrize(
    ("mount", "expected"),
    [
        ("/srv/a:/a:z,rslave", {"options": ["rslave", "z"]}),
        ("data:/a:nocopy", {"options": ["nocopy"], "name": "own", "labels": {"tier": "gold"}}),
        (
            "{type: bind, source: /srv/a, target: /a, bind: {create_host_path: true}}",
            {"create": True},
        ),
        (
            "{type: bind, source: /srv, target: /a, x-serviced-sched: {shared: true}}",
            {"shared": True},
        ),
    ],
)
def test_a_compose_mounts_options_are_honoured(machine, mount, expected):
    volumes = "volumes: {data: {name: own, labels: [tier=gold]}}"
    text = f"name: a\nservices:\n  web:\n    image: x\n    volumes:\n    - {mount}\n{volumes}"
    (service,) = machine.json("convert", machine.write("compose.yaml", text))["services"]
    assert {key: service["volumes"][0][key] for key in expected} == expected
