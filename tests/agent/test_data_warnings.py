"""Commands warn about the data that keeps an instance on its host, or that is left behind."""

import pytest

from serviced_sched.model.errors import BadInput
from serviced_sched.model.mounts import is_system_path
from serviced_sched.operations import redundancy
from tests.agent.worker.test_volume_records import (
    DISK,
    IMAGE_DB,
    MOUNTS,
    NAS,
    command,
    deploy,
    listed,
    reason,
)
from tests.support.operations import volumes_report


def warning_text(answer):
    return " ".join(answer["warnings"])


def check(sim):
    return redundancy.check_report(sim.snapshot(), sim.now, "host", 1)


def lose_the_data(sim, *names):
    sim.operator.command("stop", names)
    sim.run(8)
    sim.runtimes["a"].stored.clear()
    sim.folders.clear()


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        ("named", "volume data"),
        ("bind", "path /srv/db"),
        ("image", "the volume that its image declares at /data"),
    ],
)
def test_a_blocked_move_names_the_data_and_the_ways_to_move_it(sim, kind, data):
    deploy(sim, kind)
    moved = sim.operator.reschedule("db", 0, "", dry_run=True, move_data=False)
    for answer in (sim.drain("a", dry_run=True, move_data=kind == "bind"), moved, check(sim)):
        assert f"default.db keeps its data in {data}" in answer["warnings"]
        assert "volume adopt --host" in warning_text(answer)
        assert "leaves its data behind and starts empty" in warning_text(answer)


def test_check_says_when_a_repair_would_start_empty(sim):
    sim.apply({"name": "web", "image": "nginx", "disposable_data": True})
    deploy(sim, "image", disposable_data=True)
    assert check(sim)["redundant"]
    assert "leaves the data of default.db behind" in warning_text(check(sim))


def test_remove_host_names_the_data_that_it_leaves_behind(sim):
    deploy(sim, "named", host="c")
    sim.kill_agent("c")
    sim.run(5)
    answer = sim.operator.remove_host("c", force=True, dry_run=True)
    assert "leaves the data of volume data behind on c" in warning_text(answer)


def test_a_rollback_says_which_volume_it_leaves(sim):
    service = deploy(sim, "named")
    sim.apply(service | {"volumes": ["newer:/data"]})
    sim.run(30)
    assert "will no longer mount volume newer" in warning_text(sim.operator.rollback("db"))


@pytest.mark.parametrize("mounts", [[], [DISK]], ids=["image", "disk"])
def test_a_rename_without_prune_is_refused_if_it_would_start_empty(sim, mounts):
    sim.behave("postgres", volumes=("/data",))
    service = IMAGE_DB | {"volumes": mounts}
    sim.apply(service, datastores=[NAS])
    sim.run(8)
    with pytest.raises(BadInput, match=r"would start without its data.* add --prune"):
        sim.apply(service | {"name": "pg"})
    sim.apply(service | {"name": "other", "environment": {"POSTGRES_DB": "other"}})
    sim.apply(service, service | {"name": "pg"})


def test_a_rename_is_recognised_although_it_renames_the_built_image(sim):
    for image in "default-db", "default-pg":
        sim.behave(image, volumes=("/data",))
    sim.apply({"name": "db", "image": "default-db"})
    sim.run(8)
    renamed = {"name": "pg", "image": "default-pg"}
    with pytest.raises(BadInput, match="add --prune"):
        sim.apply(renamed)
    assert "takes over the data of db" in warning_text(sim.apply(renamed, prune=True))


def test_a_rename_that_is_not_recognised_says_what_it_leaves(sim):
    deploy(sim, "image")
    answer = sim.apply({"name": "pg", "image": "mirror/postgres"}, prune=True)
    assert "removed service default.db is left behind on a" in warning_text(answer)


def test_a_rename_after_a_removal_says_what_it_leaves(sim):
    service = deploy(sim, "image")
    command(sim, "remove")
    assert "does not go to default.pg" in warning_text(sim.apply(service | {"name": "pg"}))
    assert "left behind" not in warning_text(sim.apply(service))


def test_a_rename_that_takes_the_data_leaves_nothing(sim):
    service = deploy(sim, "image")
    answer = sim.apply(service | {"name": "pg"}, {"name": "web", "image": "nginx"}, prune=True)
    assert "left behind" not in warning_text(answer)


@pytest.mark.parametrize(
    ("keys", "warns"),
    [({}, True), ({"volumes": ["/srv/conf:/conf:ro"]}, False), ({"max_per_host": 1}, False)],
)
def test_a_warning_says_how_to_spread_replicas_that_share_a_writable_path(sim, keys, warns):
    web = {"name": "web", "image": "nginx", "instances": 2, "volumes": ["/srv/conf:/conf"]}
    assert ("mount that read-only" in warning_text(sim.apply(web | keys))) == warns


@pytest.mark.parametrize("kind", [kind for kind in MOUNTS if kind != "bind"])
def test_disposable_data_that_was_pruned_does_not_fail_the_start(sim, kind):
    deploy(sim, kind, disposable_data=True, host="a")
    lose_the_data(sim, "db")
    command(sim, "start")
    assert sim.placed("db") == [(0, "a")]


def test_a_disposable_service_does_not_recreate_data_that_another_keeps(sim):
    owner = deploy(sim, "named", host="a")
    sim.apply(owner, owner | {"name": "job", "disposable_data": True})
    sim.run(8)
    lose_the_data(sim, "db", "job")
    command(sim, "start", "job")
    assert "its data is missing" in reason(sim, "job")
    assert sim.runtimes["a"].stored == {}


def test_a_container_with_no_definition_still_uses_its_volume(sim):
    deploy(sim, "named")
    assert listed(sim, "state") == [("in use",)]
    snapshot = sim.snapshot().fork()
    del snapshot.services["default.db"]
    assert [row["state"] for row in volumes_report(snapshot)] == ["in use"]


def test_a_project_under_usr_src_is_data_but_kernel_sources_are_not():
    assert not is_system_path("/usr/src/shop/data")
    assert all(map(is_system_path, ["/usr/src", "/usr/src/linux-headers-6.1/include"]))


def test_an_app_under_a_new_name_goes_to_the_path_that_it_wrote_before(sim):
    service = deploy(sim, "bind")
    assert sim.placed("db") == [(0, "a")]
    sim.apply({"name": "filler", "host": "a", "memory": "2G"})
    command(sim, "remove")
    sim.apply(service, app="shop")
    sim.run(8)
    assert [row["host"] for row in sim.ps("shop.db")] == ["a"]
