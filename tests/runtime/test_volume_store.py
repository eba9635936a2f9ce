"""The contract of `Runtime.data`, for volumes and for disks."""

import io
import os
import random
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from serviced_sched.model.storage import FoundVolume
from serviced_sched.model.task import Volume
from serviced_sched.model.transfer import DataSize
from serviced_sched.runtime.docker import helpers
from serviced_sched.runtime.docker.helper_image import remove_unused_images
from serviced_sched.runtime.docker.runtime import clusters_with_containers
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.processes import command_lines
from tests.runtime.benches import WEB
from tests.support.waiting import until

DATA = Volume("volume", "data", "/data")


@pytest.fixture(params=["in_docker", "as_process", "in_memory"])
def bench(request):
    if request.param == "in_docker":
        request.getfixturevalue("docker_client")
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["volume", "disk"])
def volume(request, bench, tmp_path):
    (tmp_path / "store").mkdir()
    disk = Volume("bind", f"{tmp_path}/store/shop/web.0.data", "/data", size=1, create=True)
    volume = DATA if request.param == "volume" else disk
    yield volume
    bench.runtime.data.write_lock("shop", volume, 0)


def test_a_lock_needs_no_volume_and_outlives_the_agent(bench, volume):
    data, found = bench.runtime.data, bench.runtime.volumes()
    assert data.read_lock("shop", volume) == 0
    for lock in (9, 10, 10, 3):
        data.write_lock("shop", volume, lock)
        assert bench.new_runtime().data.read_lock("shop", volume) == lock
    assert data.read_lock("shop", Volume("volume", "other", "/data")) == 0
    assert data.read_lock("blog", DATA) == 0
    assert not data.exists("shop", volume)
    assert bench.runtime.volumes() == found

    data.write_lock("shop", volume, 0)
    assert data.read_lock("shop", volume) == 0


def test_a_volume_is_listed_with_its_lock(bench):
    data = bench.runtime.data
    data.create("shop", DATA)
    data.write_lock("shop", DATA, 7)
    found = bench.runtime.volumes()
    data.write_lock("shop", DATA, 0)
    assert FoundVolume("data", "shop", lock=7) in found
    assert FoundVolume("data", "shop") in bench.runtime.volumes()


@pytest.mark.full
def test_a_created_volume_is_the_one_that_an_instance_mounts(bench, volume):
    data = bench.runtime.data
    data.create("shop", volume)
    data.create("shop", volume)
    assert data.exists("shop", volume)
    assert (FoundVolume("data", "shop") in bench.runtime.volumes()) == (volume == DATA)
    assert data.running_users("shop", volume) == []

    bench.run(volumes=(volume,), stop_signal="SIGKILL")
    assert len(data.running_users("shop", volume)) == 1
    assert data.running_users("blog", DATA) == []
    bench.runtime.stop(WEB)
    assert data.running_users("shop", volume) == []

    bench.runtime.remove(WEB)
    bench.runtime.remove_volume("shop", volume)
    assert not data.exists("shop", volume)


real_only = pytest.mark.parametrize("bench", ["in_docker", "as_process"], indirect=True)


def run(access, *command, stdin=b""):
    tool = access.run(command)
    tool.write(stdin)
    tool.close_input()
    return b"".join(iter(tool.read, b"")), tool.wait()


def archive_of(name, content=b"", **fields):
    buffer, entry = io.BytesIO(), tarfile.TarInfo(name)
    entry.size = len(content)
    for field, value in fields.items():
        setattr(entry, field, value)
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def unpack(access, *arguments, **fields):
    return run(access, "tar", "-xPf-", stdin=archive_of(*arguments, **fields))[1]


@pytest.mark.full
@real_only
def test_tools_read_and_write_what_an_instance_mounts(bench, volume):
    data, content = bench.runtime.data, random.Random(1).randbytes(3_000_000)
    with pytest.raises(RuntimeFailure, match="its data is missing"):
        data.open("shop", volume, writable=True)
    assert not data.exists("shop", volume)

    data.create("shop", volume)
    with closing(data.open("shop", volume, writable=True)) as access:
        assert unpack(access, "large", content) == (0, "")
        assert unpack(access, "note", b"hello") == (0, "")
        assert unpack(access, "same", type=tarfile.LNKTYPE, linkname="large") == (0, "")
        assert data.running_users("shop", volume) == []
        assert bench.runtime.observe() == []
    assert bench.output_of("cat $SERVICED_SCHED_DIR/data/note", volumes=(volume,)) == "hello"

    with closing(data.open("shop", volume, writable=False)) as access:
        output, result = run(access, "tar", "-cf-", "large")
        assert result == (0, "")
        with tarfile.open(fileobj=io.BytesIO(output)) as archive:
            assert archive.extractfile("large").read() == content
        assert "Read-only file system" in unpack(access, "other").errors
    measured = data.measure("shop", volume)
    assert measured.files == 3
    assert len(content) < measured.changing <= measured.size < len(content) + 100_000
    assert data.room("shop", volume) > 0
    assert data.free_space() > 0
    assert data.copy_problem() == ""


@pytest.mark.full
@real_only
def test_a_tool_reaches_nothing_outside_its_volume(bench, tmp_path):
    (tmp_path / "secret").write_text("secret")
    bench.runtime.data.create("shop", DATA)
    with closing(bench.runtime.data.open("shop", DATA, writable=True)) as access:
        assert unpack(access, "out", type=tarfile.SYMTYPE, linkname=str(tmp_path)).code == 0
        for name in ("out/new", f"{tmp_path}/new", "../new"):
            assert unpack(access, name, b"new").code
        for name in ("out/secret", f"{tmp_path}/secret"):
            assert "No such file" in run(access, "tar", "-chf-", name)[1].errors
        assert run(access, "sh")[1] == (1, "sh is not installed on this host")
    assert not (tmp_path / "new").exists()


@pytest.mark.full
@real_only
def test_another_agent_ends_an_access(bench, volume):
    bench.runtime.data.create("shop", volume)
    with closing(bench.runtime.data.open("shop", volume, writable=True)) as access:
        waiting = access.run(["tar", "-xf-"])
        bench.new_runtime().data.end_access("shop", volume)
        bench.runtime.remove_volume("shop", volume)
        with pytest.raises(RuntimeFailure, match="was ended"):
            waiting.wait()


@pytest.mark.full
@real_only
def test_another_clusters_volume_cannot_be_opened(bench, volume):
    bench.runtime.data.create("shop", volume)
    with pytest.raises(RuntimeFailure, match="belongs to another cluster"):
        bench.new_runtime(cluster="other").data.open("shop", volume, writable=False)


@pytest.mark.full
def test_a_volume_that_is_removed_as_it_is_opened_stays_removed(in_docker, monkeypatch):
    def remove_first(api, ensure_image=helpers.ensure_image):
        in_docker.runtime.remove_volume("shop", DATA)
        return ensure_image(api)

    in_docker.runtime.data.create("shop", DATA)
    monkeypatch.setattr(helpers, "ensure_image", remove_first)
    with pytest.raises(RuntimeFailure, match="its data is missing"):
        in_docker.runtime.data.open("shop", DATA, writable=True)
    assert not in_docker.runtime.data.exists("shop", DATA)


@pytest.mark.full
def test_a_helper_is_confined_and_leaves_nothing_on_its_daemon(on_own_host):
    data, api, images = on_own_host.runtime.data, on_own_host.api, on_own_host.api.images()
    data.create("shop", DATA)
    data.write_lock("shop", DATA, 4)
    with closing(data.open("shop", DATA, writable=True)) as access:
        assert unpack(access, "file", b"text", uid=70_000) == (0, "")
        (helper,) = api.containers()
        assert [mount["Destination"] for mount in helper["Mounts"]] == ["/volume/data"]
        assert helper["HostConfig"]["NetworkMode"] == "none"
        assert clusters_with_containers(on_own_host.host) == []
    assert (data.measure("shop", DATA).files, data.read_lock("shop", DATA)) == (1, 4)
    data.write_lock("shop", DATA, 0)
    remove_unused_images()
    assert api.containers(all=True) == []
    assert [image["Id"] for image in api.images()] == [image["Id"] for image in images]


OPEN_AND_WAIT = """
import sys
from pathlib import Path
from serviced_sched.runtime.docker.runtime import DockerRuntime
from serviced_sched.runtime.process.runtime import ProcessRuntime
from serviced_sched.model.task import Volume

kind, cluster, path = sys.argv[1:]
runtime = DockerRuntime(cluster, "h", "") if kind == "in_docker" else ProcessRuntime(
    cluster, "h", "", Path(path).parent
)
access = runtime.data.open("shop", Volume("bind", path, "/", size=1), writable=True)
tool = access.run(["tar", "-xf-", f"--exclude={path}"])
print("open", flush=True)
tool.wait()
"""


@pytest.mark.full
@pytest.mark.parametrize("kind", ["in_docker", "as_process"])
def test_a_killed_agent_leaves_no_helper(request, kind, tmp_path, docker_client):
    cluster = request.getfixturevalue(kind).cluster

    def leftovers():
        mark = f"--exclude={tmp_path}"
        label = f"serviced-sched.helper={tmp_path}"
        containers = docker_client.api.containers(all=True, filters={"label": label})
        return [each for each, words in command_lines() if mark in words] + containers

    command = [sys.executable, "-c", OPEN_AND_WAIT, kind, cluster, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as agent:
        try:
            assert agent.stdout.readline() == b"open\n"
            until(lambda: len(leftovers()) == (2 if kind == "in_docker" else 1))
            status = Path(f"/proc/{leftovers()[0].pid}/status").read_text()
            # CHOWN, DAC_OVERRIDE, FOWNER, FSETID, MKNOD and SETFCAP, with no way to gain more
            assert "CapBnd:\t000000008800001b" in status
            assert "CapEff:\t000000008800001b" in status
        finally:
            agent.kill()
    until(lambda: not leftovers(), 30)


@pytest.mark.full
@pytest.mark.parametrize("file_system", ["the test's", "tmpfs"])
def test_the_files_that_a_final_copy_would_read_are_timed(file_system, tmp_path):
    """Each file is old by the tool's clock, which spares it unless ctimes are not reliable."""
    script = """if True:
        import time
        from serviced_sched.runtime.helper import measuring
        with open("large", "wb") as file:
            file.seek(2**26), file.write(b"x" * 2**25), file.truncate(2**30)
        measuring.measure(), print(flush=True)
        time.time_ns = lambda now=time.time_ns(): now + 100 * 10**9
        measuring.measure()
    """
    mount = f"mount -t tmpfs tmpfs {tmp_path} && " if file_system == "tmpfs" else ""
    command = f'{mount}cd {tmp_path} && "$0" -c "$1"'
    output = subprocess.check_output(["unshare", "-m", "sh", "-c", command, sys.executable, script])
    new, old = (DataSize(*map(int, line.split())) for line in output.splitlines())
    assert 2**25 <= new.changing <= new.size < 2**26
    assert new.read_ms > 0
    is_read_again = file_system == "tmpfs"
    assert (old.changing, old.read_ms > 0) == (new.changing * is_read_again, is_read_again)


REMOVE_DISK = """
import sys
from serviced_sched.model.task import Volume
from serviced_sched.runtime.docker.runtime import DockerRuntime

cluster, path, adopted = sys.argv[1:]
disk = Volume("bind", path, "/data", size=1, adopted=bool(adopted))
for _ in range(2):
    DockerRuntime(cluster, "h", "").remove_volume("shop", disk)
"""


@pytest.mark.full
@pytest.mark.parametrize("is_foreign", [False, True])
def test_an_agent_without_privileges_deletes_a_disk(in_docker, tmp_path, is_foreign):
    def remove(adopted=""):
        cluster = "other" if is_foreign else in_docker.cluster
        command = [sys.executable, "-c", REMOVE_DISK, cluster, folder, adopted]
        return subprocess.run(["setpriv", "--bounding-set=-all", *command], stderr=subprocess.PIPE)

    folder = tmp_path / "shop/web.0.data"
    in_docker.runtime.data.create("shop", Volume("bind", str(folder), "/data", size=1))
    (folder / "private").mkdir(0o700)
    (folder / "private/link").symlink_to("../../neighbour")
    (neighbour := folder.with_name("neighbour")).mkdir()
    (neighbour / "file").touch()
    for path in (folder, folder / "private", *([folder.parent] if is_foreign else [])):
        os.chown(path, 70, 70)
        path.chmod(0o700)
    if is_foreign:
        assert b"belongs to another cluster" in remove().stderr
        assert (folder / "private").exists()
    assert remove("adopted" if is_foreign else "").stderr == b""
    assert sorted(folder.parent.rglob("*")) == [neighbour, neighbour / "file"]
