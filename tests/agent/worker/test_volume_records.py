"""Volume records, with the real leader and workers."""

import pytest

from serviced_sched.model.errors import BadInput, Blocked, NotFound
from tests.support.operations import volumes_report

DB = {"name": "db", "image": "postgres", "volumes": ["data:/data"]}
IMAGE_DB = {"name": "db", "image": "postgres"}
DISK = {"source": "data", "target": "/data", "size": "1G"}
NAS = {"name": "nas", "path": "/nas", "size": "9G", "shared": True}
NFS = {"source": "data", "target": "/data", "driver_opts": {"type": "nfs", "device": ":/x"}}
MOUNTS = {
    "named": ["data:/data"],
    "own": [{"source": "data", "target": "/data", "per_instance": True}],
    "bind": ["/srv/db:/data"],
    "image": [],
}


def listed(sim, *keys):
    rows = volumes_report(sim.snapshot())
    return [tuple(row[key] for key in keys or ("name", "host", "state")) for row in rows]


def command(sim, verb, name="db"):
    sim.operator.command(verb, [name])
    sim.run(8)


def reason(sim, name="db"):
    return sim.ps(name)[0]["reason"]


def deploy(sim, kind, **keys):
    if kind == "image":
        sim.behave("postgres", volumes=("/data",))
    service = IMAGE_DB | {"volumes": MOUNTS[kind]} | keys
    sim.apply(service)
    sim.run(8)
    return service


def most_at_once(sim, *names):
    counts = []
    sim.invariants.append(lambda: counts.append(sum(len(sim.containers(n)) for n in names)))
    return counts


@pytest.mark.parametrize("kind", MOUNTS)
def test_an_instance_stays_with_its_data(sim, kind):
    deploy(sim, kind)
    blocked = sim.drain("a", dry_run=True, move_data=False)["blocked"]
    assert [row["reason"] for row in blocked] == ["its data is on a"]
    sim.apply({"name": "filler", "host": "a", "memory": "2G"})
    command(sim, "stop")
    command(sim, "start")
    assert sim.placed("db") == [(0, "a")]
    sim.runtimes["a"].down = True
    sim.kill_agent("a")
    sim.run(90)
    assert sim.placed("db") == []
    assert reason(sim).startswith("its data is on a")


@pytest.mark.parametrize("kind", ["bind", "image"])
def test_a_standby_never_takes_over_without_the_data(sim, kind):
    deploy(sim, kind, standby=True)
    assert "its data is only on a" in reason(sim)
    sim.runtimes["a"].down = True
    sim.kill_agent("a")
    sim.run(90)
    assert sim.placed("db") == []


@pytest.mark.parametrize("kind", ["named", "own"])
def test_an_update_is_refused_if_a_volume_and_min_available_make_it_impossible(sim, kind):
    service = deploy(sim, kind, min_available=1)
    with pytest.raises(Blocked, match="lower min_available"):
        sim.apply(service | {"environment": {"V": "2"}})


@pytest.mark.parametrize("kind", ["bind", "image"])
def test_an_update_stops_the_old_writer_first_whatever_the_minimum(sim, kind):
    service = deploy(sim, kind, min_available=1)
    mounts, counts = sim.runtimes["a"].mounts("db"), most_at_once(sim, "db")
    (warning,) = sim.apply(service | {"environment": {"V": "2"}})["warnings"]
    sim.run(20)
    assert "stops before its replacement starts" in warning
    assert (max(counts), len(sim.starts("db"))) == (1, 2)
    assert sim.runtimes["a"].mounts("db") == mounts != [{}]


@pytest.mark.parametrize(
    ("kind", "keys", "most"),
    [
        ("named", {}, 2),
        ("own", {}, 1),
        ("image", {}, 1),
        ("image", {"disposable_data": True}, 2),
    ],
)
def test_start_first_never_gives_an_instances_own_data_two_writers(sim, kind, keys, most):
    service = deploy(sim, kind, update_config={"order": "start-first"}, **keys)
    counts = most_at_once(sim, "db")
    sim.apply(service | {"environment": {"V": "2"}})
    sim.run(20)
    assert (max(counts), len(sim.starts("db"))) == (most, 2)


@pytest.mark.parametrize(
    "mount",
    [
        "/var/run/docker.sock:/var/run/docker.sock",
        "/dev/snd:/dev/snd",
        "/etc/localtime:/etc/localtime",
        "/srv/conf:/conf:ro",
        {"source": "/mnt/nfs/media", "target": "/media", "shared": True},
    ],
    ids=str,
)
def test_a_mount_that_is_not_data_does_not_tie_an_instance_to_its_host(sim, mount):
    sim.apply({"name": "web", "instances": 3, "volumes": [mount]})
    sim.run(8)
    assert [host for _, host in sim.placed("web")] == ["a", "b", "c"]
    assert (sim.drain("a", dry_run=True)["blocked"], listed(sim)) == ([], [])


@pytest.mark.parametrize("mount", [DISK, NFS], ids=["disk", "nfs"])
def test_the_only_writer_of_shared_storage_waits_for_its_lost_host(sim, mount):
    sim.apply(DB | {"volumes": [mount]}, datastores=[NAS])
    sim.run(8)
    sim.kill_agent("a")
    sim.run(200)
    assert sim.placed("db") == [(0, "a")]
    assert "declare-dead a" in reason(sim)


@pytest.mark.parametrize("mount", [DISK, NFS], ids=["disk", "nfs"])
def test_shared_storage_moves_with_its_instance_and_keeps_one_record(sim, mount):
    sim.apply(DB | {"volumes": [mount]}, datastores=[NAS])
    sim.run(8)
    counts = most_at_once(sim, "db")
    sim.drain("a")
    sim.run(20)
    assert (sim.placed("db"), max(counts)) == ([(0, "b")], 1)
    assert listed(sim) == [("data", "b", "in use")]


def test_replicas_on_network_storage_are_spread_and_replaced(sim):
    sim.apply(DB | {"volumes": [NFS], "instances": 2})
    sim.run(8)
    assert sim.placed("db") == [(0, "a"), (1, "b")]
    sim.runtimes["a"].down = True
    sim.kill_agent("a")
    sim.run(90)
    assert sim.placed("db") == [(0, "c"), (1, "b")]


def test_services_that_start_at_different_times_still_share_one_host(sim):
    thumbs = {"name": "thumbs", "volumes": ["media:/media"]}
    importer = {"name": "importer", "volumes": ["/srv/inbox/new:/inbox"]}
    upload = {"name": "upload", "volumes": ["media:/media", "/srv/inbox:/inbox"], "host": "c"}
    sim.apply(thumbs, importer, upload | {"depends_on": ["thumbs", "importer"]})
    sim.run(12)
    assert [sim.placed(name) for name in ("thumbs", "importer", "upload")] == [[(0, "c")]] * 3


def test_the_first_of_a_group_takes_a_host_with_room_for_all_of_it(sim):
    sim.apply({"name": "filler", "host": "a", "memory": "4G"})
    small, large = (DB | {"name": n, "memory": m} for n, m in (("db", "1G"), ("backup", "6G")))
    sim.apply(small | {"strategy": "pack"}, large)
    sim.run(8)
    assert sim.placed("db") == sim.placed("backup") == [(0, "b")]


def test_a_service_that_cannot_join_its_volume_waits_and_says_why(sim):
    sim.apply(DB | {"host": "a"}, DB | {"name": "backup", "host": "b"})
    sim.run(8)
    assert sim.placed("backup") == []
    assert "b does not hold volume data, which it shares with db; that is on a" in reason(
        sim, "backup"
    )


def test_one_path_on_two_pinned_hosts_is_two_separate_folders(sim):
    nodes = [{"name": f"minio-{h}", "host": h, "volumes": ["/mnt/data:/data"]} for h in "ab"]
    sim.apply(*nodes)
    sim.run(8)
    assert listed(sim) == [("/mnt/data", "a", "in use"), ("/mnt/data", "b", "in use")]


@pytest.mark.parametrize("keys", [{"max_per_host": 1}, {"strategy": "require-separate"}], ids=str)
def test_with_one_instance_per_host_each_has_its_own_volume_and_keeps_it_after_a_rename(
    simulate, keys
):
    sim = simulate("abcd")
    sim.apply({"name": "filler", "host": "a", "memory": "6G"})
    db = DB | keys | {"instances": 3, "memory": "3G"}
    sim.apply(db)
    sim.run(8)
    hosts = sorted(host for _, host in sim.placed("db"))
    sim.apply(db | {"name": "pg"}, prune=True)
    sim.run(20)
    assert sorted(host for _, host in sim.placed("pg")) == hosts == ["b", "c", "d"]


@pytest.mark.parametrize("kind", [*MOUNTS, "disk"])
def test_a_renamed_service_gets_its_data_after_the_old_one_has_stopped(sim, kind):
    sim.behave("postgres", volumes=("/data",))
    db = IMAGE_DB | {"volumes": MOUNTS.get(kind, [DISK]), "stop_delay": "4s"}
    sim.apply(db | {"host": "b"}, datastores=[NAS | {"shared": False}])
    sim.run(8)
    mounts, counts = sim.runtimes["b"].mounts("db"), most_at_once(sim, "db", "pg")
    sim.apply(db | {"name": "pg"}, prune=True)
    sim.run(20)
    assert (sim.runtimes["b"].mounts("pg"), max(counts)) == (mounts, 1)
    assert listed(sim, "services", "state") == [(["pg"], "in use")]


@pytest.mark.parametrize("mounts", [[], [DISK]], ids=["image", "disk"])
def test_a_new_service_under_a_former_name_gets_data_of_its_own(simulate, mounts):
    sim = simulate("a")
    sim.behave("postgres", volumes=("/data",))
    db = IMAGE_DB | {"volumes": mounts}
    for services in ([db], [db | {"name": "pg"}], [db | {"name": "pg"}, db]):
        sim.apply(*services, datastores=[NAS], prune=True)
        sim.run(12)
    (first,), (second,) = (sim.runtimes["a"].mounts(name) for name in ("pg", "db"))
    assert first["/data"] != second["/data"]


def test_an_ambiguous_rename_is_refused(sim):
    sim.behave("postgres", volumes=("/data",))
    sim.apply(IMAGE_DB, IMAGE_DB | {"name": "other"})
    sim.run(8)
    with pytest.raises(BadInput, match="not clear whether it takes the data of db, other"):
        sim.apply(IMAGE_DB | {"name": "pg"}, prune=True)


def test_an_instance_keeps_a_volume_that_only_its_earlier_image_declared(sim):
    deploy(sim, "image")
    mounts = sim.runtimes["a"].mounts("db")
    sim.behave("postgres:18", volumes=("/new",))
    sim.apply(IMAGE_DB | {"image": "postgres:18"})
    sim.run(20)
    (now,) = sim.runtimes["a"].mounts("db")
    assert (now["/data"], sorted(now)) == (mounts[0]["/data"], ["/data", "/new"])


@pytest.mark.parametrize("kind", ["named", "image"])
def test_a_change_that_leaves_data_behind_says_so_and_keeps_it(sim, kind):
    service = deploy(sim, kind)
    (warning,) = sim.apply(service | {"volumes": ["fresh:/data"]})["warnings"]
    sim.run(20)
    assert "its data is left behind on a" in warning
    assert sorted(listed(sim, "state")) == [("in use",), ("unused",)]


def test_a_move_of_disposable_data_says_what_it_leaves_behind(sim):
    deploy(sim, "named", disposable_data=True)
    warnings = " ".join(sim.drain("a")["warnings"])
    sim.run(20)
    assert "leaves the data of volume data behind on a" in warnings
    assert listed(sim) == [("data", "a", "unused"), ("data", "b", "in use")]


@pytest.mark.parametrize("kind", MOUNTS)
def test_missing_data_fails_the_start_until_its_record_is_removed(sim, kind):
    deploy(sim, kind)
    command(sim, "stop")
    sim.runtimes["a"].stored.clear()
    sim.folders.clear()
    sim.operator.command("start", ["db"])
    sim.run(120)
    assert (sim.placed("db"), sim.runtimes["a"].stored) == ([], {})
    assert "its data is missing" in reason(sim)

    command(sim, "stop")
    sim.operator.remove_volume(listed(sim)[0][0])
    sim.run(8)
    command(sim, "start")
    assert len(sim.placed("db")) == 1


def test_a_worker_that_is_cut_off_knows_what_it_has_written(sim):
    sim.apply(DB)
    while not sim.containers("db"):
        sim.turn()
    sim.cut("a")
    sim.run(3)
    runtime = sim.runtimes["a"]
    runtime.remove(runtime.observe()[0].ref)
    runtime.stored.clear()
    sim.run(10)
    assert (sim.containers("db"), runtime.stored) == ([], {})


def test_another_clusters_volume_decides_the_host_and_is_refused_until_adopted(sim):
    sim.runtimes["c"].stored["default", "data"] = "earlier"
    sim.run(8)
    sim.apply(DB)
    sim.run(200)
    assert (sim.placed("db"), listed(sim)) == ([], [("data", "c", "foreign")])
    assert "another cluster (earlier)" in reason(sim)
    with pytest.raises(Blocked, match="belongs to cluster earlier"):
        sim.operator.remove_volume("data")

    sim.operator.adopt_volume("data")
    sim.run(3)
    assert (sim.placed("db"), listed(sim)) == ([(0, "c")], [("data", "c", "in use")])


def test_adopting_a_volume_on_another_host_moves_the_service_there(sim):
    deploy(sim, "named")
    with pytest.raises(Blocked, match="b has no volume data"):
        sim.operator.adopt_volume("data", host="b")
    sim.runtimes["b"].stored["default", "data"] = ""
    sim.run(8)
    with pytest.raises(Blocked, match=r"run `stop default\.db --wait` first"):
        sim.operator.adopt_volume("data", host="b")
    command(sim, "stop")
    sim.operator.adopt_volume("data", host="b")
    command(sim, "start")
    assert sim.placed("db") == [(0, "b")]
    assert listed(sim) == [("data", "a", "unused"), ("data", "b", "in use")]


def test_an_external_volume_takes_the_service_to_a_host_that_has_it(sim):
    sim.apply(DB | {"volumes": [{"source": "legacy", "target": "/data", "external": True}]})
    sim.run(8)
    assert "has no external volume legacy" in reason(sim)
    sim.runtimes["c"].stored["", "legacy"] = ""
    sim.run(12)
    assert sim.placed("db") == [(0, "c")]

    command(sim, "remove")
    sim.operator.remove_volume("legacy")
    sim.run(8)
    assert (listed(sim), list(sim.runtimes["c"].stored)) == ([], [("", "legacy")])


def test_only_volume_remove_deletes_data(sim):
    deploy(sim, "named")
    with pytest.raises(Blocked, match="is in use"):
        sim.operator.remove_volume("data")
    with pytest.raises(NotFound, match="did you mean data"):
        sim.operator.remove_volume("dtaa")
    command(sim, "remove")
    sim.operator.remove_volume("default.data", dry_run=True)
    sim.run(600)
    assert listed(sim, "services", "state") == [(["db"], "unused")]
    assert list(sim.runtimes["a"].stored) == [("default", "data")]

    sim.operator.remove_volume("default.data")
    sim.run(3)
    assert (listed(sim), sim.runtimes["a"].stored) == ([], {})


def test_a_removal_that_its_host_hears_of_too_late_deletes_nothing(sim):
    deploy(sim, "named")
    command(sim, "stop")
    sim.operator.remove_volume("data")
    sim.kill_agent("a")
    sim.run(700, tick=10)
    sim.start_agent("a")
    sim.run(8)
    assert list(sim.runtimes["a"].stored) == [("default", "data")]
    assert listed(sim, "state", "problem") == [
        ("unused", "a heard of the removal too late; repeat it")
    ]
