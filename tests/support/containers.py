"""The real Docker engine, and an image for it that needs no registry."""

import io
import secrets
import shutil
import subprocess
import tarfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import docker
import pytest
from docker.errors import APIError, DockerException, NotFound

from tests.support import programs
from tests.support.waiting import until

INDEX_PAGE = "hello from busybox\n"

_FOLDERS = {"bin": 0o755, "etc": 0o755, "tmp": 0o1777, "www": 0o755}
_FILES = {
    "etc/passwd": "root:x:0:0:root:/:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    "etc/group": "root:x:0:\nnogroup:x:65534:\n",
    "www/index.html": INDEX_PAGE,
}


@pytest.fixture(scope="session")
def docker_client():
    with closing(connect_to_docker()) as client:
        yield client


@pytest.fixture(scope="session")
def busybox_image(docker_client):
    """The name of an image whose default command serves /www on port 8080."""
    with imported_busybox(docker_client) as image:
        yield image


def connect_to_docker():
    try:
        # The same endpoint as the product's: from_env would also try the CLI's context.
        return docker.DockerClient(**docker.utils.kwargs_from_env())
    except DockerException:
        programs.missing("A Docker engine", "install and start Docker, or set DOCKER_HOST")


@contextmanager
def imported_busybox(docker_client):
    repository, tag = "serviced-sched-test", secrets.token_hex(6)
    docker_client.api.import_image_from_data(
        busybox_filesystem(),
        repository=repository,
        tag=tag,
        changes=["ENV PATH=/bin", 'CMD ["httpd", "-f", "-p", "8080", "-h", "/www"]'],
    )
    try:
        yield f"{repository}:{tag}"
    finally:
        remove_image(docker_client.api, f"{repository}:{tag}")


def remove_image(api, name):
    """Removes an image, including the tag that a worker added to keep it."""
    for tag in api.inspect_image(name)["RepoTags"]:
        api.remove_image(tag, force=True)


def remove_cluster(docker_client, cluster_id):
    """Remove a cluster's containers, its networks, and its volumes."""
    api = docker_client.api
    volumes = set()

    def all_gone():
        listed = api.containers(all=True, filters={"label": f"serviced-sched.cluster={cluster_id}"})
        for container in listed:
            volumes.update(m["Name"] for m in container["Mounts"] or () if m["Type"] == "volume")
            with suppress(APIError):  # a removal may already be under way
                api.remove_container(container["Id"], v=True, force=True)
        return not listed

    until(all_gone, what=f"the containers of cluster {cluster_id} to go")
    for network in api.networks(filters={"label": f"serviced-sched.cluster={cluster_id}"}):
        with suppress(APIError):  # it is gone, or Docker has miscounted those that left at once
            api.remove_network(network["Id"])
    labelled = api.volumes(filters={"label": f"serviced-sched.cluster={cluster_id}"})["Volumes"]
    for volume in volumes.union(each["Name"] for each in labelled or ()):
        # Volume names hold no cluster id, so another cluster may be using this one.
        if not api.containers(all=True, filters={"volume": volume}):
            with suppress(NotFound):
                api.remove_volume(volume)


def busybox_filesystem():
    """Returns a tar archive of busybox and its applets, with a page in /www."""
    busybox = shutil.which("busybox")
    if not busybox or subprocess.run(["ldd", busybox], capture_output=True).returncode == 0:
        programs.missing("A static busybox", "apt-get install busybox-static")
    applets = subprocess.check_output([busybox, "--list"], text=True).split()
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:

        def add(name, mode, content=b"", kind=tarfile.REGTYPE, link=""):
            entry = tarfile.TarInfo(name)
            entry.mode, entry.size, entry.type, entry.linkname = mode, len(content), kind, link
            archive.addfile(entry, io.BytesIO(content))

        for name, mode in _FOLDERS.items():
            add(name, mode, kind=tarfile.DIRTYPE)
        for name, text in _FILES.items():
            add(name, 0o644, text.encode())
        add("bin/busybox", 0o755, Path(busybox).read_bytes())
        for applet in sorted(set(applets) - {"busybox"}):
            add(f"bin/{applet}", 0o777, kind=tarfile.SYMTYPE, link="busybox")
    return buffer.getvalue()
