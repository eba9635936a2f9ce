"""Built images stay on two hosts, reach only those who may have them, and go when unused."""

import gzip
import io
import socket
from contextlib import nullcontext
from functools import partial

import httpx
import pytest

from serviced_sched.agent.artifacts import copies, host, schedulers
from serviced_sched.agent.artifacts.schedulers import Schedulers
from serviced_sched.agent.leader import maintenance
from serviced_sched.model import limits
from serviced_sched.model.artifacts import Blob
from serviced_sched.model.builds import built_tag
from serviced_sched.model.errors import BadInput, Blocked, Forbidden, Unreachable
from serviced_sched.runtime import blob_folder
from serviced_sched.store import layout, records
from serviced_sched.store.interface import Delete
from tests.support.artifacts import TOKEN, ArtifactCluster, Image, digest, make_old, stored_blobs
from tests.support.gateways import write
from tests.support.waiting import until

FIRST, SECOND = Image((b"base", b"one")), Image((b"base", b"two"))


@pytest.fixture(autouse=True)
def quick_repairs(monkeypatch):
    monkeypatch.setattr(maintenance, "_SWEEP_INTERVAL", 0.5)
    monkeypatch.setattr(host, "_REPAIR_INTERVAL", 0.05)
    monkeypatch.setattr(copies, "_RETRY_SECONDS", 0.2)
    monkeypatch.setattr(copies, "_RECHECK_SECONDS", 0.5)


@pytest.fixture(params=[True, pytest.param(False, marks=pytest.mark.full)], ids=["joined", "plain"])
def cluster(request, tmp_path):
    with ArtifactCluster(tmp_path, has_identities=request.param) as cluster:
        cluster.start("s1", "scheduler")
        yield cluster


@pytest.fixture
def plain(tmp_path):
    with ArtifactCluster(tmp_path, has_identities=False) as cluster:
        cluster.start("s1", "scheduler")
        yield cluster


def download(agent, image, blob):
    source = Schedulers(agent.config, agent.store, agent.cache)
    with agent.artifacts.folder.receiving(blob) as incoming:
        source.download(image.ref, blob, incoming)
        return gzip.decompress(incoming.verified().read())


def outcome(result):
    [change] = result["changes"]
    return change["change"], change["digest"]


def test_an_image_is_on_a_worker_of_its_pool_until_there_are_two_schedulers(cluster):
    cluster.start("other", pool="elsewhere")
    workers = {cluster.start(name).config.name for name in ("w1", "w2")}
    client = cluster.client("s1")
    FIRST.send(client).apply(client)
    [keeper] = set(cluster.record(FIRST).hosts) - {"s1"}
    assert keeper in workers
    assert cluster.holders(FIRST) >= {"s1", keeper}
    assert stored_blobs(cluster.agents["other"].artifacts.folder) == set()

    cluster.lose(keeper)
    [spare] = workers - {keeper}
    until(lambda: cluster.record(FIRST).hosts == ("s1", spare))
    folder = cluster.agents[spare].artifacts.folder
    make_old(folder)
    cluster.agents[spare].artifacts.sweep()
    assert cluster.holders(FIRST) == {"s1", spare}

    cluster.start("s2", "scheduler")
    until(lambda: cluster.record(FIRST).hosts == ("s1", "s2"))
    cluster.agents[spare].artifacts.sweep()
    assert cluster.holders(FIRST) == {"s1", "s2"}
    assert stored_blobs(folder) == set()
    assert outcome(FIRST.apply(client)) == ("unchanged", FIRST.ref.digest)


def test_a_worker_gets_only_the_layers_of_what_it_is_assigned(cluster):
    runs, idle = cluster.start("w1"), cluster.start("w2")
    client = cluster.client("s1")
    FIRST.send(client).apply(client, host="w1")
    SECOND.send(client).apply(client, "other", instances=0)
    until(lambda: client.instances("web", state="running"))

    assert download(runs, FIRST, FIRST.blobs[1]) == b"one"
    for agent, image, blob in (
        (idle, FIRST, FIRST.blobs[1]),
        (runs, SECOND, SECOND.blobs[1]),
        (runs, FIRST, SECOND.blobs[1]),
    ):
        with pytest.raises(Unreachable, match="is not assigned anything that uses this blob"):
            download(agent, image, blob)


@pytest.mark.full
def test_a_joined_worker_is_known_by_its_certificate_alone(tmp_path):
    with ArtifactCluster(tmp_path, has_identities=True) as cluster:
        cluster.start("s1", "scheduler")
        runs, idle, client = cluster.start("w1"), cluster.start("w2"), cluster.client("s1")
        FIRST.send(client).apply(client, host="w1")
        until(lambda: client.instances("web", state="running"))

        impostor = Schedulers(idle.config, idle.store, idle.cache)
        impostor._query = {"host": "w1"}
        with (
            idle.artifacts.folder.receiving(FIRST.blobs[0]) as incoming,
            pytest.raises(Unreachable, match="host w2 is not assigned"),
        ):
            impostor.download(FIRST.ref, FIRST.blobs[0], incoming)

        key = records.IDENTITIES.key("w1")
        cluster.store.commit([Delete(key, cluster.store.read([key])[key].version)])
        with pytest.raises(Unreachable):
            download(runs, FIRST, FIRST.blobs[0])


def test_a_new_build_rolls_out_and_back_and_a_plan_keeps_it(plain):
    plain.start("w1")
    client = plain.client("s1")
    document = {"app": "shop", "services": [{"name": "web", "image": "shop-web"}]}
    with pytest.raises(BadInput, match="shop-web has not been built for this service yet"):
        client.apply(document, builds={"shop.web": ""})

    assert outcome(FIRST.send(client).apply(client)) == ("created", FIRST.ref.digest)
    assert client.find_blobs("shop", [each.digest for each in SECOND.blobs])["stored"].keys() == {
        digest(b"base")
    }
    assert outcome(SECOND.send(client).apply(client)) == ("changed", SECOND.ref.digest)
    assert outcome(client.rollback("web")) == ("changed", FIRST.ref.digest)

    plan = client.plan(document, builds={"shop.web": ""})
    assert outcome(plan) == ("changed", FIRST.ref.digest)
    assert outcome(client.apply(document, expect=plan["expect"])) == ("changed", FIRST.ref.digest)


class DockerWith:
    """A worker's Docker, as far as a rollback asks it."""

    def __init__(self):
        self.images = set()

    def has(self, images):
        return {image: image in self.images for image in images}


@pytest.mark.full
@pytest.mark.parametrize("target", ["service", "app"])
def test_a_rollback_to_a_lost_image_is_refused_unless_its_hosts_still_have_it(plain, target):
    dockers, client = {"w1": DockerWith(), "w2": DockerWith()}, plain.client("s1")
    for name, docker in dockers.items():
        plain.start(name).images = docker
    for image in FIRST, SECOND:
        image.send(client).apply(client, instances="per-host")
        until(lambda: [row["settled"] for row in client.services()] == [True], 30)
    for agent in plain.agents.values():
        agent.artifacts.folder._file(FIRST.blobs[1]).unlink(missing_ok=True)
    roll_back = partial(client.rollback, "web")
    if target == "app":
        roll_back = partial(client.rollback_app, "shop")

    for dry_run in True, False:
        with pytest.raises(Blocked, match=f"shop.web needs {FIRST.ref}, which is on no live host"):
            roll_back(dry_run=dry_run)
    dockers["w1"].images.add(built_tag(FIRST.build))
    with pytest.raises(Blocked, match="which is not on w2"):
        roll_back()
    assert [row["version"] for row in client.services()] == [2]
    assert client.status()["lost_images"] == []  # The present version has all that it needs.

    dockers["w2"].images.add(built_tag(FIRST.build))
    result = roll_back()
    assert outcome(result) == ("changed", FIRST.ref.digest)
    assert "no other host can start it" in result["warnings"][0]
    until(lambda: client.status()["lost_images"] == [{"app": "shop", "service": "web"}])
    url, headers = plain.agents["s1"].config.url, {"Authorization": f"Bearer {TOKEN}"}
    assert "serviced_sched_lost_images 1.0" in httpx.get(f"{url}/metrics", headers=headers).text
    other = plain.client("s1", client.create_token("blog", "viewer", apps=["blog"])["token"])
    assert other.status()["lost_images"] == []


@pytest.mark.full
def test_a_host_with_the_last_copy_is_removed_only_by_force(plain):
    plain.start("w1")
    client = plain.client("s1")
    FIRST.send(client).apply(client, instances=0)
    assert plain.record(FIRST).hosts == ("s1", "w1")
    plain.stop("w1")
    until(lambda: client.hosts()[0]["state"] != "ready")
    assert client.remove_host("w1", dry_run=True)["warnings"] == []

    plain.agents["s1"].artifacts.folder._file(FIRST.blobs[1]).unlink()
    until(lambda: plain.record(FIRST).hosts == ("w1",))
    with pytest.raises(Blocked, match="w1 has images or files of shop that no other live host has"):
        client.remove_host("w1")
    assert "apply each again" in client.remove_host("w1", force=True)["warnings"][0]
    until(lambda: plain.record(FIRST).hosts == ())


def test_an_app_can_neither_see_nor_claim_another_apps_layers(plain):
    admin = plain.client("s1")
    FIRST.send(admin).apply(admin)
    thief = plain.client("s1", admin.create_token("thief", "operator", apps=["blog"])["token"])
    digests, copy = [each.digest for each in FIRST.blobs], FIRST._replace(app="blog")

    assert thief.find_blobs("blog", digests)["stored"] == {}
    with pytest.raises(Forbidden):
        thief.find_blobs("shop", digests)
    with pytest.raises(Forbidden):
        SECOND.send(thief)
    document = {"app": "blog", "services": [{"name": "web", "image": "shop-web"}]}
    with pytest.raises(BadInput, match="has a build of another image or app"):
        thief.apply(document, builds={"blog.web": FIRST.build})
    with pytest.raises(BadInput, match="has a build of another image"):
        thief.apply(document, expect={"blog.web": f"absent {FIRST.build}"})
    document["services"][0]["image"] = FIRST.build.partition("@")[0]
    with pytest.raises(BadInput, match="has a build of another image or app"):
        thief.apply(document, builds={"blog.web": FIRST.build})
    with pytest.raises(BadInput, match="does not have that digest"):
        thief.upload_blob("blog", digest(b"base"), io.BytesIO(b"a guess"))
    thief.upload_blob("blog", copy.ref.digest, io.BytesIO(copy.config))
    with pytest.raises(BadInput, match="has not been sent to the cluster"):
        copy.apply(thief)

    # An image of its own under the same name changes nothing for the other app.
    SECOND._replace(app="blog").send(thief).apply(thief)
    [row] = thief.images()
    assert (row["app"], row["versions"], row["hosts"]) == ("blog", ["web v1"], ["s1"])
    assert {row["app"]: row["digest"] for row in admin.services()} == {
        "shop": FIRST.ref.digest,
        "blog": SECOND.ref.digest,
    }


@pytest.mark.full
def test_layers_that_went_to_different_schedulers_are_brought_together(cluster):
    cluster.start("s2", "scheduler")
    cluster.start("s3", "scheduler")
    for name, content in zip(cluster.agents, (*FIRST.layers, FIRST.config), strict=True):
        cluster.client(name).upload_blob("shop", digest(content), io.BytesIO(content))
    FIRST.apply(cluster.client("s2"))
    assert len(cluster.holders(FIRST)) >= 2
    until(lambda: cluster.record(FIRST).hosts == ("s1", "s2", "s3"))
    assert cluster.holders(FIRST) == {"s1", "s2", "s3"}


@pytest.mark.full
def test_a_damaged_layer_is_never_used_and_is_replaced(cluster):
    worker, client = cluster.start("w1"), cluster.client("s1")
    FIRST.send(client).apply(client)
    until(lambda: client.instances("web", state="running"))
    folder = cluster.agents["s1"].artifacts.folder
    folder._file(FIRST.blobs[1]).write_bytes(gzip.compress(b"rot"))

    with pytest.raises(Unreachable, match="does not have that digest"):
        download(worker, FIRST, FIRST.blobs[1])
    until(lambda: cluster.holders(FIRST) == {"s1", "w1"})
    assert download(worker, FIRST, FIRST.blobs[1]) == b"one"


@pytest.mark.full
def test_an_apply_from_the_source_heals_a_cluster_that_has_lost_an_image(cluster):
    worker, client = cluster.start("w1"), cluster.client("s1")
    FIRST.send(client).apply(client)
    until(lambda: client.instances("web", state="running"))
    for agent in worker, cluster.agents["s1"]:
        agent.artifacts.folder._file(FIRST.blobs[0]).unlink()

    until(lambda: cluster.record(FIRST).hosts == ())
    assert any("is on no live host" in each["message"] for each in client.events()["events"])
    with pytest.raises(Unreachable, match="s1 lacks it"):
        download(worker, FIRST, FIRST.blobs[0])
    assert digest(b"base") not in client.find_blobs("shop", [digest(b"base")])["stored"]

    assert outcome(FIRST.send(client).apply(client)) == ("unchanged", FIRST.ref.digest)
    assert cluster.record(FIRST).hosts == ("s1", "w1")
    assert download(worker, FIRST, FIRST.blobs[0]) == b"base"


@pytest.mark.full
def test_a_lost_record_is_written_again_from_a_workers_copy(cluster):
    worker, client = cluster.start("w1"), cluster.client("s1")
    FIRST.send(client).apply(client)
    record, key = cluster.record(FIRST), records.ARTIFACTS.key(FIRST.ref.name)
    write(cluster.store, key, b"garbage")
    for blob in FIRST.blobs:
        cluster.agents["s1"].artifacts.folder._file(blob).unlink()
    make_old(worker.artifacts.folder)
    worker.artifacts.sweep()

    until(
        lambda: (
            [each.data for each in cluster.store.read([key]).values()] == [layout.encode(record)]
        )
    )
    assert cluster.holders(FIRST) == {"s1", "w1"}


@pytest.mark.full
def test_only_the_layers_that_no_kept_version_uses_are_deleted(plain):
    client, artifacts = plain.client("s1"), plain.agents["s1"].artifacts
    images = [Image((b"base", b"%d" % number)) for number in range(12)]
    for image in images:
        image.send(client).apply(client, instances=0)
    client.upload_blob("shop", digest(b"never applied"), io.BytesIO(b"never applied"))
    until(lambda: plain.record(images[0]) is None)
    everything = stored_blobs(artifacts.folder)
    artifacts.sweep()
    assert stored_blobs(artifacts.folder) == everything  # All of it was sent within the hour.

    make_old(artifacts.folder)
    write(plain.store, layout.RESTORED, layout.EMPTY)
    artifacts.sweep()
    assert stored_blobs(artifacts.folder) == everything
    client.release_brake()
    artifacts.sweep()
    assert everything - stored_blobs(artifacts.folder) == {b"0", images[0].config, b"never applied"}


def test_nothing_is_stored_unless_the_second_copy_is_made(plain):
    worker, client = plain.start("w1"), plain.client("s1")
    worker.artifacts.folder.path.parent.mkdir(exist_ok=True)
    worker.artifacts.folder.path.write_text("a file where the folder should be")
    with pytest.raises(Blocked, match=r"could not be put on 2 hosts.*w1"):
        FIRST.send(client).apply(client)
    assert client.services() == []

    worker.artifacts.folder.path.unlink()
    plain.lose("w1")
    assert any("on only one live host" in each for each in FIRST.apply(client)["warnings"])


@pytest.mark.full
def test_a_download_ends_once_its_host_is_removed(tmp_path, monkeypatch):
    with ArtifactCluster(tmp_path, has_identities=True) as cluster:
        folder = cluster.start("s1", "scheduler").artifacts.folder
        worker, client = cluster.start("w1"), cluster.client("s1")
        FIRST.send(client).apply(client, host="w1")
        until(lambda: client.instances("web", state="running"))
        key = records.IDENTITIES.key("w1")

        def endless_chunks():
            cluster.store.commit([Delete(key, cluster.store.read([key])[key].version)])
            while True:
                yield b""

        monkeypatch.setattr(schedulers, "STALL_SECONDS", None)
        monkeypatch.setattr(folder, "read", lambda blob: nullcontext(endless_chunks()))
        with pytest.raises(Unreachable):
            download(worker, FIRST, FIRST.blobs[0])


@pytest.mark.full
def test_an_upload_ends_once_its_token_is_revoked(plain):
    admin, folder = plain.client("s1"), plain.agents["s1"].artifacts.folder
    url, secret = httpx.URL(plain.agents["s1"].config.url), admin.create_token("ci", "operator")
    with socket.create_connection((url.host, url.port), timeout=30) as connection:
        connection.sendall(
            f"POST /v1/apps/shop/blobs/{digest(b'')} HTTP/1.1\r\nHost: s1\r\n"
            f"Authorization: Bearer {secret['token']}\r\nContent-Length: 9999\r\n\r\n".encode()
        )
        until(lambda: stored_blobs(folder) == {None})
        admin.revoke_token("ci")
        assert connection.recv(12) == b"HTTP/1.1 401"
    assert stored_blobs(folder) == set()


def test_a_refused_or_interrupted_upload_leaves_nothing(plain, monkeypatch):
    client, folder = plain.client("s1"), plain.agents["s1"].artifacts.folder
    url, content = httpx.URL(plain.agents["s1"].config.url), bytes(3 * 1024**2)
    with socket.create_connection((url.host, url.port)) as connection:
        connection.sendall(
            f"POST /v1/apps/shop/blobs/{digest(content)} HTTP/1.1\r\nHost: s1\r\n"
            f"Authorization: Bearer {TOKEN}\r\nContent-Length: 9999\r\n\r\n".encode()
            + gzip.compress(content)[:100]
        )
        until(lambda: stored_blobs(folder) == {None})
    until(lambda: stored_blobs(folder) == set())

    assert client.upload_blob("shop", digest(content), io.BytesIO(content), dry_run=True)["size"]
    with pytest.raises(BadInput, match="is not valid gzip data"):
        client.upload_blob("shop", digest(content), io.BytesIO(content), is_gzip=True)
    for module, name, value, message in (
        (limits, "BLOB_SIZE", limits.BLOB_SIZE._replace(most=1024**2), "over the limit of 1M"),
        (limits, "APP_BLOBS_SIZE", limits.APP_BLOBS_SIZE._replace(most=100), "app shop has stored"),
        (blob_folder, "reserve_of", lambda size: size, "is too full"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(module, name, value)
            with pytest.raises((BadInput, Blocked), match=message):
                client.upload_blob("shop", digest(content), io.BytesIO(content))
    with pytest.raises(BadInput, match="64 hexadecimal digits"):
        client.find_blobs("shop", ["sha256:../../s1.lock"])
    assert stored_blobs(folder) == set()
    assert folder.sizes([Blob("shop", digest(content))]) == [0]
