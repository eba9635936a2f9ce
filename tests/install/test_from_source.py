"""A laptop deploys a project to a secured cluster whose hosts cannot see the project's folder."""

import json
import os
import shutil
from contextlib import closing

import pytest

from tests.support.box_images import box_images
from tests.support.docker_view import page_at
from tests.support.laptop import Laptop
from tests.support.secure_testbed import open_secure_testbed
from tests.support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

DOCKERFILE = "FROM box:1\nARG V=0\nCOPY . /src\nRUN echo $V > /built\n"
IDLE = {
    "command": "sleep 9999",
    "init": True,
    "x-serviced-sched": {"update_config": {"monitor": 0}},
}


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    with open_secure_testbed(folder) as testbed, closing(Laptop(testbed, folder)) as laptop:
        testbed.bootstrap("a")
        testbed.join_hosts("w")
        yield testbed, laptop


class Project:
    def __init__(self, testbed, laptop, app):
        self.testbed, self.laptop, self.app = testbed, laptop, app

    def write(self, files=(), **services):
        compose = {"name": self.app, "services": {n: IDLE | keys for n, keys in services.items()}}
        return self.laptop.write({"compose.yaml": json.dumps(compose), **dict(files)})

    def apply(self, *arguments, **options):
        """Returns the services that changed."""
        done = self.laptop.run("apply", *(arguments or ["."]), "--wait", "-o", "json", **options)
        changes = json.loads(done.stdout)["changes"]
        return {row["service"] for row in changes if row["change"] != "unchanged"}

    def shell(self, service, script):
        container = self.testbed.docker.running(self.app, service)[0]
        return self.testbed.docker.execute(container, script).strip()

    def stored(self):
        return {row["service"] for row in self.testbed.client.services() if row["app"] == self.app}


@pytest.fixture
def project(machines, request):
    testbed, laptop = machines
    shutil.rmtree(laptop.project, ignore_errors=True)
    project = Project(testbed, laptop, request.node.name[5:25].replace("_", ""))
    yield project
    assert not any(
        host.path(laptop.folder / "compose.yaml").exists() for host in testbed.hosts.values()
    )
    if project.stored():
        laptop.run("remove", "--app", project.app, "--wait")


def test_the_hosts_get_a_base_image_and_a_new_folder_too(project):
    laptop, testbed = project.laptop, project.testbed
    laptop.host.docker.containers.create("box:2").commit("own-base")
    backup = {"build": ".", "volumes": ["./backups:/backups"], "profiles": ["tools"]}
    files = {"Dockerfile": "FROM own-base\nCMD true"}
    project.write(files, web={"build": "."}, plain={"image": "own-base"}, backup=backup)
    assert project.apply() == {"web", "plain"}
    assert project.shell("plain", "cat /version") == "2"

    assert project.apply(".", "--profile", "tools") == {"backup"}
    project.shell("backup", "echo rows > /backups/dump")
    [container] = testbed.docker.running(project.app, "backup")
    assert (
        testbed.hosts[container.host].path(laptop.folder / "backups/dump").read_text() == "rows\n"
    )
    assert not (laptop.project / "backups").exists()


def test_only_a_changed_source_rolls_out(project):
    laptop, on_w = project.laptop, {"deploy": {"placement": {"constraints": ["node.hostname==w"]}}}
    files = {"app/Dockerfile": DOCKERFILE, "app/.dockerignore": "junk", "app/code": "1"}
    built = {"build": "app"} | on_w
    project.write(files, web=built, job=built | {"image": "acme/job"}, same={"image": "acme/job"})
    images = len(laptop.host.docker.images.list(all=True))
    for preview in ["plan"], ["apply", "--dry-run"]:
        assert "nothing was built" in laptop.run(*preview, ".").stderr
    assert len(laptop.host.docker.images.list(all=True)) == images
    assert not project.stored()

    assert laptop.run("apply", ".", "--wait").stderr.count("note: building") == 1
    assert {project.shell(name, "cat /src/code") for name in ("web", "job", "same")} == {"1"}
    laptop.write({"app/junk": "ignored"})
    assert project.apply() == set()
    laptop.write({"app/code": "2"})
    assert project.apply(".", "--no-build") == set()

    laptop.run("plan", ".", "--build-arg", "V=7", "--out", "saved.json")
    assert project.apply("--plan", "saved.json") == {"web", "job", "same"}
    assert project.shell("web", "cat /src/code /built") == "27"


def test_nothing_is_stored_unless_every_build_succeeds(project):
    laptop = project.laptop
    files = {"good/Dockerfile": DOCKERFILE, "bad/Dockerfile": "FROM box:1\nRUN echo no luck; false"}
    project.write(files, good={"build": "good"}, bad={"build": "bad"})
    failure = laptop.run("apply", ".", status=1).stderr
    assert "no luck" in failure
    assert f"services.bad.build: the build of {project.app}.bad failed" in failure

    operator = project.testbed.client.create_token("builder", "operator", apps=[project.app])[
        "token"
    ]
    project.write(good={"build": "good", "privileged": True})
    refusal = laptop.run("apply", ".", token=operator, status=None).stderr
    assert "needs privileged" in refusal
    assert "building" not in refusal
    project.write(good={"build": "good"}, gone={"build": "gone"})
    assert "building" not in laptop.run("apply", ".", status=2).stderr
    assert not project.stored()

    project.write(good={"build": "good"})
    assert project.apply(token=operator) == {"good"}


def test_an_image_for_another_cpu_is_refused(project):
    host = project.laptop.host
    project.write({"Dockerfile": "FROM box:1\nCOPY . /src"}, web={"build": "."})
    host.load(box_images("s390x"))
    try:
        assert "an image for s390x here" in project.laptop.run("apply", ".", status=2).stderr
    finally:
        host.load(box_images())
    assert not project.stored()


def test_a_named_registry_gets_the_image(project):
    registry = project.testbed.start_registry()
    named = {"build": ".", "image": f"{registry.address}/team/named:1"}
    project.write({"Dockerfile": DOCKERFILE}, named=named, short={"build": "."})
    project.laptop.write({".dockerignore": "*"})

    def repositories():
        catalog = page_at(*registry.address.split(":"), "/v2/_catalog")
        return set(json.loads(catalog)["repositories"])

    assert project.apply() == {"named", "short"}
    assert repositories() == {"team/named"}
    assert project.apply() == set()
    assert project.apply(".", "--registry", f"{registry.address}/team") == {"short"}
    assert repositories() == {"team/named", f"team/{project.app}-short"}
    registry.stop()
    assert "could not be pushed" in project.laptop.run("apply", ".", status=1).stderr
    assert project.apply(".", "--no-push") >= {"short"}


def test_mounted_files_travel_and_roll_back(project):
    laptop, large = project.laptop, os.urandom(3 * 1024**2)
    mounts = ["./site:/www:ro", "./run.sh:/version:ro", "./empty:/etc/empty:ro", "/www/cache"]
    files = {"site/page": "1", "site/large": large, "run.sh": "#!/bin/sh\necho ran", "empty": ""}
    folder = project.write(files, web={"image": "box:1", "volumes": mounts, "user": "1234"})
    (folder / "run.sh").chmod(0o755)
    (folder / "site" / "link").symlink_to("../../../etc/empty")
    (folder / "site" / "nothing").mkdir()
    token = project.testbed.client.create_token("deployer", "operator", apps=[project.app])["token"]

    assert project.apply(token=token) == {"web"}
    listing = project.shell("web", "ls /www; /version; wc -c < /www/link; wc -c < /www/large")
    assert listing.split() == [
        *["cache", "large", "link", "nothing", "page", "ran", "0"],
        str(len(large)),
    ]
    assert project.shell("web", "grep -Ec ' /(www|version|etc/empty) \\S+ ro,' /proc/mounts") == "3"

    (folder / "site" / "page").touch()
    assert project.apply() == set()
    laptop.run("plan", ".", "--out", "saved.json")
    laptop.write({"site/page": "2"})
    assert "site changed after" in laptop.run("apply", "--plan", "saved.json", status=1).stderr
    assert project.apply() == {"web"}
    assert project.shell("web", "cat /www/page") == "2"
    laptop.run("rollback", f"{project.app}.web", "--wait")
    assert project.shell("web", "cat /www/page") == "1"

    viewer = project.testbed.client.create_token("reader", "viewer")["token"]
    snapshot = json.loads(laptop.run("snapshot", "-o", "json", token=viewer).stdout)
    digests = [f["digest"] for s in snapshot["services"] for f in s.get("project_files", ())]
    assert [digest.partition(":")[0] for digest in digests] == ["<hidden"] * 3


def test_a_writable_folder_with_files_is_never_replaced_by_an_empty_one(project):
    project.write({"data/rows": "1"}, db={"image": "box:1", "volumes": ["./data:/data"]})
    assert "is not sent" in project.laptop.run("apply", ".").stderr
    until(lambda: "does not exist" in project.laptop.run("ps", "--app", project.app).stdout)
    assert not project.testbed.docker.running(project.app)
    assert not any(
        h.path(project.laptop.folder / "data").exists() for h in project.testbed.hosts.values()
    )
