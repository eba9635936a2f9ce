"""The decisions about images, and the checks on what is sent, with no cluster."""

import gzip
import io
import json
import random
import tracemalloc

import pytest
from msgspec.structs import replace

from serviced_sched.model.access import Grant
from serviced_sched.model.artifacts import Artifact, Blob, layers_of
from serviced_sched.model.builds import built_name, built_tag
from serviced_sched.model.cluster import Member
from serviced_sched.model.errors import BadInput
from serviced_sched.model.host import Host
from serviced_sched.model.service import Service
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.model.task import Task, find_image_problem, revision_of
from serviced_sched.operations.builds.artifacts import (
    choose_holders,
    needed_images,
    spare_hosts,
    unwanted_blobs,
)
from serviced_sched.runtime.blob_folder import BlobFolder, reserve_of
from serviced_sched.runtime.docker.fetched_images import FetchedImage
from serviced_sched.runtime.docker.image_cleaner import LocalImage, choose_unneeded
from serviced_sched.runtime.docker.kept_images import KEPT_REPOSITORY
from tests.support.artifacts import digest, stored_blobs
from tests.support.builders import G

MINE, THEIRS = digest(b"mine"), digest(b"theirs")
BUILT = built_tag(built_name("shop", MINE))
OWN_KEPT, OTHER_KEPT = f"{KEPT_REPOSITORY}:mark.group-1-id", f"{KEPT_REPOSITORY}:group-1-id"


@pytest.mark.parametrize(
    ("fetched", "names", "options", "fate"),
    [
        ({"web:1"}, {"web:1", OWN_KEPT}, {}, "removed"),
        ({"web:1"}, set(), {}, "removed"),  # Its tag has moved on.
        ({BUILT}, {BUILT}, {}, "removed"),
        ({"web:1"}, {"web:1"}, {"needed": True}, "stays"),
        ({"web:1"}, {"web:1"}, {"has_container": True}, "stays"),
        ({"web:1"}, {"web:1", "web:mine"}, {}, "stays"),
        ({"web:1"}, {"web:1", OTHER_KEPT}, {}, "stays"),
        ({"web:1"}, {"web:1"}, {"was_here": True}, "stays"),
        (None, {"web:1", OWN_KEPT}, {}, "stays"),
        ({BUILT}, {BUILT}, {"was_here": True}, "untagged"),
        ({BUILT}, {BUILT, "mine:1"}, {}, "untagged"),
        ({BUILT}, {BUILT}, {"was_here": True, "needed": True}, "stays"),
    ],
)
def test_a_worker_removes_only_what_it_fetched_and_nobody_needs(fetched, names, options, fate):
    record = FetchedImage(frozenset(fetched or ()), was_here=options.get("was_here", False))
    local = {"id": LocalImage(frozenset(names), options.get("has_container", False))}
    needed = ["id"] if options.get("needed") else []
    choice = choose_unneeded({"id": record} if fetched else {}, local, needed, "mark")
    assert choice == {"removed": (["id"], []), "untagged": ([], ["id"]), "stays": ([], [])}[fate]


def test_the_image_that_was_used_longest_ago_goes_first():
    fetched = {name: FetchedImage(used=used) for name, used in {"a": 3, "b": 1, "c": 2}.items()}
    local = dict.fromkeys("abc", LocalImage(frozenset()))
    assert choose_unneeded(fetched | {"gone": FetchedImage()}, local, (), "").removable == [*"bca"]


def test_a_rollback_target_is_needed_but_not_every_image_that_had_its_tag():
    tasks = [Task(image="web:1"), Task(image="web:2", image_build=MINE), Task(image="new:1")]
    snapshot = Snapshot(tasks={revision_of(task): task for task in tasks})
    earlier, current = (Service("web", task=task, revision=revision_of(task)) for task in tasks[:2])
    snapshot.history["default.web.1"] = replace(earlier, reported_build=THEIRS)
    snapshot.services["default.web"] = current
    images = {
        "earlier": ["web:1", THEIRS],
        "older": ["web:1", digest(b"older")],
        "current": [MINE],
        "has no build yet": ["new:1"],
        "unused": ["old:1"],
    }
    assert needed_images(snapshot, images) == ["earlier", "current", "has no build yet"]


@pytest.mark.parametrize(
    ("complete", "silent", "holders"),
    [
        ("s1 s2 s3", "", "s1 s2 s3"),
        ("s1 s2 w1", "", "s1 s2"),
        ("s1 w2 w1", "", "s1 w2"),
        ("s1 w2", "w1", "s1 w2"),
        ("s1", "w1", "s1 w1"),  # It may return, and nothing has replaced it.
        ("", "", ""),
    ],
)
def test_workers_keep_copies_only_to_make_up_the_number(complete, silent, holders):
    chosen = choose_holders(["s1", "s2", "s3"], complete.split(), silent.split())
    assert chosen == tuple(holders.split())


def test_a_copy_goes_only_to_a_worker_that_may_run_the_service():
    hosts = [Host(name, 1000, G, runtimes=("docker",)) for name in ("a", "b", "not-granted")]
    hosts += [
        replace(hosts[0], name="far", pool="other"),
        replace(hosts[0], name="bare", runtimes=()),
    ]
    snapshot = Snapshot(hosts={host.name: host for host in hosts})
    snapshot.grants["shop"] = Grant("shop", hosts=("a", "b", "far", "bare"))
    service = Service("web", "shop", Task(image="web"))
    assert sorted(spare_hosts(snapshot, [service])) == ["a", "b"]
    assert spare_hosts(snapshot, [replace(service, host="b")]) == ["b"]
    assert spare_hosts(snapshot, [replace(service, hosts=("a", "far"))]) == ["a"]


def test_every_app_has_its_own_valid_name_in_docker():
    tags = [
        built_tag(built_name(app, MINE)) for app in ("shop", "Shop", "a_-b", "a-", "a___b", "app")
    ]
    assert len(set(tags)) == len(tags)
    assert not any(map(find_image_problem, tags))


@pytest.mark.parametrize(
    "config",
    [
        # Docker would read the second list, and use those layers without being sent them.
        '{"rootfs": {"diff_ids": ["%s"]}, "RootFS": {"diff_ids": ["%s"]}}',
        '{"rootfs": {"diff_ids": ["%s"]}, "rootf\u017f": {"diff_ids": ["%s"]}}',
        '{"rootfs": {"diff_ids": ["%s"], "DIFF_IDS": ["%s"]}}',
        '{"rootfs": {"diff_ids": ["%s", "../%s"]}}',
        '{"rootfs": {"diff_ids": ["%s", ["%s"]]}}',
        '{"rootfs": ["%s", "%s"]}',
        '["%s", "%s"]',
        "%s %s",
    ],
)
def test_a_config_that_docker_could_read_differently_is_refused(config):
    with pytest.raises(BadInput, match="not the config of an image"):
        layers_of((config % (MINE, THEIRS)).encode())


def test_a_config_may_have_labels_that_differ_only_in_case():
    config = {"config": {"Labels": {"a": "", "A": ""}}, "rootfs": {"diff_ids": [MINE, MINE]}}
    assert layers_of(json.dumps(config).encode()) == (MINE, MINE)


def test_a_blob_is_accepted_however_it_is_cut_and_only_if_it_is_whole(tmp_path):
    folder, draw = BlobFolder(tmp_path), random.Random(1)
    parts = [draw.randbytes(3000), bytes(3 * 1024**2), b""]
    data, blob = b"".join(map(gzip.compress, parts)), Blob("shop", digest(b"".join(parts)))
    for bad in (data[:-1], data + b"x", data + gzip.compress(b"more"), b""):
        with pytest.raises(BadInput):
            folder.write(blob, [bad])
    assert stored_blobs(folder) == set()
    for _ in range(5):
        cuts = [0, *sorted(draw.sample(range(len(data)), 20)), len(data)]
        assert folder.write(blob, map(lambda a, b: data[a:b], cuts, cuts[1:])) == len(data)
    assert stored_blobs(folder) == {b"".join(parts)}


def test_a_blob_is_never_held_in_memory(tmp_path):
    content = bytes(32 * 1024**2)
    folder, blob, file = BlobFolder(tmp_path), Blob("shop", digest(content)), io.BytesIO(content)
    tracemalloc.start()
    try:
        folder.add(blob, file)
        assert folder.verify(blob)
        assert tracemalloc.get_traced_memory()[1] < 8 * 1024**2
    finally:
        tracemalloc.stop()


def test_the_reserve_is_a_tenth_of_the_disk_within_bounds():
    assert [reserve_of(size * G) / G for size in (1, 20, 2000)] == [0.25, 2, 5]


@pytest.mark.parametrize(("holders", "deletes"), [("s w2", True), ("s gone", False), ("", False)])
def test_a_worker_that_returns_keeps_its_copy_until_two_live_hosts_have_one(holders, deletes):
    roles = {"s": "scheduler", "w1": "worker", "w2": "worker"}
    agents = {name: Member("", "", (role,), "", "", "", 0.0) for name, role in roles.items()}
    image = Artifact("shop", "image", MINE, (THEIRS,), hosts=tuple(holders.split()))
    found = unwanted_blobs(
        Snapshot(), {image.ref.name: image}, [image.ref], "w1", agents, image.blobs
    )
    assert found == (image.blobs if deletes else [])
