"""Images travel between real daemons of each kind, and workers clean a disk that is really full."""

import io
import os
import subprocess
from contextlib import ExitStack, closing

import pytest

from serviced_sched.agent.leader import maintenance
from serviced_sched.agent.system import System
from serviced_sched.cli.project.send_images import send_images, tag_local_images
from serviced_sched.model.artifacts import Blob
from serviced_sched.model.builds import built_tag, digest_of
from serviced_sched.model.task import Task
from serviced_sched.runtime.blob_folder import BlobFolder
from serviced_sched.runtime.docker.built_images import BuiltImages
from serviced_sched.runtime.docker.fetched_images import FetchedImages
from serviced_sched.runtime.docker.image_cleaner import ImageCleaner
from serviced_sched.runtime.docker.runtime import DockerRuntime
from serviced_sched.runtime.interface import RuntimeFailure
from tests.support import current_docker, programs
from tests.support.artifacts import ArtifactCluster
from tests.support.box_images import box_images
from tests.support.docker_host import DockerHost
from tests.support.network import Network
from tests.support.registry import Registry
from tests.support.waiting import until

pytestmark = pytest.mark.full

KINDS = {
    "old": (None, {}),
    "classic": (current_docker.ENGINE, {"features": {"containerd-snapshotter": False}}),
    "containerd": (current_docker.ENGINE, current_docker.SETTINGS),
}


class Daemons(ExitStack):
    def __init__(self, folder, network, monkeypatch):
        super().__init__()
        self.folder, self._network, self._monkeypatch = folder, network, monkeypatch
        self.hub = network.add("hub")

    def start(self, name, kind, disk=None):
        engine, settings = KINDS[kind]
        if engine and not engine.exists():
            programs.missing("A current Docker", "run `scripts/install-test-programs --full`")
        (private := self.folder / f"{name}-private").mkdir()
        host = DockerHost(name, self._network.add(name), self.hub, private, engine, settings)
        self.enter_context(closing(host))
        if disk:  # The test and the daemon both see this mount.
            (data := host.socket.parent / "data").mkdir()
            subprocess.run(
                ["mount", "-t", "tmpfs", "-o", f"size={disk}", "tmpfs", data], check=True
            )
            self.callback(subprocess.run, ["umount", data], check=True)
            self.callback(host.power_off)
        host.power_on()
        host.start_docker()
        host.load(box_images())
        return host

    def use(self, host):
        self._monkeypatch.setenv("DOCKER_HOST", host.docker_url)


@pytest.fixture
def daemons(tmp_path, monkeypatch):
    # The test stays outside this network. The API's threads are shared with later tests' agents.
    with Network() as network, Daemons(tmp_path, network, monkeypatch) as daemons:
        yield daemons


@pytest.fixture
def cluster(daemons, tmp_path, monkeypatch):
    monkeypatch.setattr(maintenance, "_SWEEP_INTERVAL", 0.5)
    with ArtifactCluster(tmp_path, has_identities=False) as cluster:
        cluster.start("s1", "scheduler")
        yield cluster


def build(host, tag, *lines):
    dockerfile = io.BytesIO("\n".join(lines).encode())
    host.docker.images.build(fileobj=dockerfile, tag=tag, network_mode="none", rm=True)


def tags_of(host):
    return {tag for image in host.docker.api.images() for tag in image["RepoTags"] or ()} - {
        "<none>:<none>"
    }


def leave_free(host, share):
    """Fills the small disk of a host's Docker, up to this share of it."""
    filler = host.socket.parent / "data" / "filler"
    filler.unlink(missing_ok=True)
    disk = os.statvfs(filler.parent)
    filler.write_bytes(bytes(int((disk.f_bavail - share * disk.f_blocks) * disk.f_frsize)))


class Worker:
    """The Docker side of a worker, which reads the scheduler's folder instead of downloading."""

    def __init__(self, daemons, host, source):
        daemons.use(host)
        self.host, self._source = host, source
        self.fetched = FetchedImages(daemons.folder / f"{host.name}.images")
        self._images = BuiltImages(self.fetched, BlobFolder(daemons.folder / host.name))
        self.runtime = DockerRuntime("0" * 12, host.name, "127.0.0.1", fetched=self.fetched)

    def load(self, build):
        """Returns how many layers it had to fetch."""
        opened = []

        def open_layer(digest):
            opened.append(digest)
            return self._source.open_compressed(Blob("shop", digest))

        with self._source.open(Blob("shop", digest_of(build))) as config:
            self._images.load(build, config.read(), open_layer)
        self.runtime.prepare(Task(image="shop-web", image_build=build, pull_policy="always"))
        return len(opened)

    def run(self, build, command):
        options = {"network_mode": "none", "remove": True}
        return self.host.docker.containers.run(built_tag(build), command, **options).decode()


def test_only_missing_layers_travel_between_every_kind_of_docker(daemons, cluster):
    client, folder = cluster.client("s1"), cluster.agents["s1"].artifacts.folder
    hosts = [daemons.start(kind, kind) for kind in KINDS]
    workers = [Worker(daemons, host, folder) for host in hosts]
    base_is_sent = False
    for laptop in hosts:
        daemons.use(laptop)
        builds = []
        for version in "12":
            shared, own = f"RUN echo {laptop.name} > /shared", f"RUN echo {version} > /own"
            build(laptop, "shop-web", "FROM box:1", shared, own, "VOLUME /data")
            sent = send_images(client, "shop", ["shop-web"])
            [row] = sent.rows
            new = 1 if builds else 2 if base_is_sent else 4
            assert (row["sent_layers"], row["skipped_layers"]) == (new, 4 - new)
            builds.append(sent.builds["shop-web"])
            base_is_sent = True
        again = send_images(client, "shop", ["shop-web"])
        assert (again.builds, again.rows[0]["sent_bytes"]) == (sent.builds, 0)

        for worker in workers:
            # Each has the base image already, and the one that built them has it all.
            expected = [0, 0] if worker.host is laptop else [2, 1]
            assert [worker.load(each) for each in builds] == expected, worker.host.name
            assert worker.run(builds[1], "cat /version /shared /own") == f"1\n{laptop.name}\n2\n"
            task = Task(image="shop-web", image_build=builds[0])
            assert worker.runtime.image_volumes(task) == ["/data"]
        assert tag_local_images("shop", ["shop-web"]) == sent.builds
        laptop.docker.api.remove_image("shop-web")
        assert not any("shop-web:latest" in tags_of(host) for host in hosts)

    # No other app can run the image by its id or its tag, as it could an ordinary one.
    for worker in workers[:-1]:
        image_id = worker.host.docker.api.inspect_image(built_tag(builds[1]))["Id"]
        for task in (
            Task(image=built_tag(builds[1]), pull_policy="never"),
            Task(image=image_id.partition(":")[2][:6], pull_policy="never"),
            Task(image="box:1", image_build=image_id, pull_policy="never"),
        ):
            with pytest.raises(RuntimeFailure, match="is not on this host"):
                worker.runtime.prepare(task)


@pytest.mark.parametrize("kind", ["old", "containerd"])
def test_a_full_disk_loses_only_the_workers_own_unneeded_images(daemons, cluster, kind):
    client, folder = cluster.client("s1"), cluster.agents["s1"].artifacts.folder
    laptop, host = daemons.start("laptop", "old"), daemons.start("w", kind, disk="400m")
    registry = Registry(daemons.folder / "registry", daemons.hub, {})
    daemons.callback(registry.stop)
    with daemons.hub.entered():
        registry.start()
    names = (
        "pulled",
        "loaded",
        "rollback",
        "tagged",
        "in-use",
        "before",
        "theirs",
        "shared",
        "recent",
    )
    for name in names:
        build(laptop, name, "FROM box:1", f"RUN dd if=/dev/urandom of=/{name} bs=1M count=8")
    daemons.use(laptop)
    builds = send_images(client, "shop", ["loaded", "rollback", "recent"]).builds
    pushed = {
        name: registry.push(laptop, name, f"{name}:1") for name in names if name not in builds
    }

    worker = Worker(daemons, host, folder)
    host.docker.images.pull(pushed["before"])
    other_cluster = FetchedImages(daemons.folder / "other.images")
    other = DockerRuntime("1" * 12, "w", "", fetched=other_cluster)
    other.prepare(Task(image=pushed["theirs"]))
    worker.load(builds["rollback"])
    for name in ("before", "theirs", "shared", "tagged", "in-use", "pulled"):
        worker.runtime.prepare(Task(image=pushed[name], pull_policy="always"))
    worker.load(builds["loaded"])
    worker.load(builds["recent"])
    other.prepare(Task(image=pushed["shared"]))
    host.docker.api.tag(pushed["tagged"], "mine")
    host.docker.containers.create(pushed["in-use"])

    rollback = built_tag(builds["rollback"])
    cleaner = ImageCleaner(
        worker.fetched, lambda images: [i for i in images if rollback in images[i]]
    )
    everything = tags_of(host)
    assert not cleaner.is_disk_low()
    cleaner.clean()
    assert tags_of(host) == everything

    def clean_with_free(share):
        leave_free(host, share)
        assert cleaner.is_disk_low()
        cleaner.clean()
        return {tag for tag in everything - tags_of(host) if "/kept:" not in tag}

    unneeded = [pushed["pulled"], built_tag(builds["loaded"]), built_tag(builds["recent"])]
    # An image takes 2% of the disk, or 4% in the containerd store, which keeps it packed as well.
    assert clean_with_free(0.149) == set(unneeded[: 3 if kind == "old" else 2])
    assert clean_with_free(0.01) == set(unneeded)
    assert worker.run(builds["rollback"], "cat /version") == "1\n"


def test_an_image_that_was_built_on_the_host_only_loses_the_clusters_tag(daemons, cluster):
    host, folder = daemons.start("w", "old"), cluster.agents["s1"].artifacts.folder
    worker = Worker(daemons, host, folder)
    build(host, "shop-web", "FROM box:1", "RUN echo 1 > /own")
    first = send_images(cluster.client("s1"), "shop", ["shop-web"]).builds["shop-web"]
    worker.load(first)
    build(host, "shop-web", "FROM box:1", "RUN echo 2 > /own")
    tags = tags_of(host)

    ImageCleaner(worker.fetched, list).clean()
    assert tags_of(host) == tags
    ImageCleaner(worker.fetched, lambda _: []).clean()
    assert tags_of(host) == tags - {built_tag(first)}
    assert host.docker.api.inspect_image(digest_of(first))["RepoTags"] == []


def test_an_agent_cleans_a_full_disk_by_itself_and_keeps_the_rollback_target(daemons, cluster):
    client, laptop = cluster.client("s1"), daemons.start("laptop", "old")
    host, names = daemons.start("w", "old", disk="100m"), ("first", "second", "gone")
    for name in names:
        build(laptop, name, "FROM box:1", f"RUN echo {name} > /own")
    daemons.use(laptop)
    builds = send_images(client, "shop", names).builds
    daemons.use(host)
    cluster.start("w", system=System())

    for name, image in ("web", "first"), ("web", "second"), ("old", "gone"):
        service = {"name": name, "image": name, "network_mode": "none"}
        document = {"app": "shop", "services": [service | {"update_config": {"monitor": 0}}]}
        client.apply(document, builds={f"shop.{name}": builds[image]})
        until(lambda: all(row["settled"] for row in client.services()))
    client.command("remove", "old")
    everything = tags_of(host)
    assert everything >= set(map(built_tag, builds.values()))
    leave_free(host, 0.05)
    until(lambda: tags_of(host) != everything)
    assert everything - tags_of(host) == {built_tag(builds["gone"])}
