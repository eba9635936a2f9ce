"""Two Compose projects whose folders have one name, and two checkouts of one project."""

import os
import shutil
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from serviced_sched.analysis.preview import preview
from serviced_sched.cli.commands.definitions import DefinitionFiles
from serviced_sched.cli.direct_store import open_database
from serviced_sched.cli.launch import local_cluster
from serviced_sched.cli.options import ComposeFlags
from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.model.errors import Blocked
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.edits import edit_for_command, edits_for_apply, snapshot_after
from serviced_sched.security.keyring import Keyring
from tests.support.builders import host

TEXT = (Path(__file__).parents[1] / "data" / "faults" / "same-folder-name.yaml").read_text()
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="Git is not installed")


class Cluster:
    def __init__(self, **fields):
        self.snapshot = Snapshot(**fields)

    def apply(self, folder, app=None, prune=False):
        """Returns the outcome for the one service. The definitions are encoded as for the API."""
        document = DefinitionFiles([folder], ComposeFlags(app).to_options()).document
        edits = edits_for_apply(self.snapshot, parse_definitions(document), prune, 1.0)
        self.snapshot = snapshot_after(self.snapshot, edits)
        return edits[0].outcome


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path))
    return Cluster()


def project(path, letter="A", before=""):
    Path(path).mkdir(parents=True, exist_ok=True)
    Path(path, "compose.yaml").write_text(before + TEXT.replace("echo A", f"echo {letter}"))
    return Path(path)


def git(folder, *words):
    identity = ("-c", "user.name=Ann", "-c", "user.email=ann@example.com")
    environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
    subprocess.run(
        ["git", "-C", folder, *identity, *words], check=True, capture_output=True, env=environment
    )


def repository(folder, remote=""):
    git(folder, "init")
    git(folder, "add", ".")
    for number in (1, 2):
        git(folder, "commit", "--allow-empty", "-m", f"Commit {number} of {folder}")
    if remote:
        git(folder, "remote", "add", "origin", remote)


def test_another_project_is_refused_until_it_has_its_own_name(cluster):
    assert cluster.apply(project("one/site")) == "created"
    with pytest.raises(Blocked, match=r"app site was applied from .*one/site.*`--app site`"):
        cluster.apply(project("two/site", "B"))
    assert cluster.apply(project("two/site", "B", "name: other\n")) == "created"
    assert cluster.apply(project("one/site", "C")) == "changed"


def test_a_name_that_was_chosen_is_protected_too(cluster):
    cluster.apply(project("one/anything", before="name: site\n"))
    with pytest.raises(Blocked):
        cluster.apply(project("two/site", "B"))


def test_a_moved_project_names_its_app_once(cluster):
    cluster.apply(project("one/site"))
    assert cluster.apply(project("two/site", "B"), app="site") == "changed"
    assert cluster.apply(project("two/site", "C")) == "changed"


def test_a_plain_copy_passes_only_while_it_changes_nothing(cluster):
    cluster.apply(project("one/site"))
    assert cluster.apply(project("two/site")) == "unchanged"
    with pytest.raises(Blocked):
        cluster.apply(project("two/site"), prune=True)
    with pytest.raises(Blocked):
        cluster.apply(project("two/site", "B"))


def test_up_does_not_start_a_copy_on_the_first_projects_data(cluster, tmp_path):
    def up(folder):
        with closing(open_database(tmp_path / "state")) as database:
            local_cluster._apply_files(database, DefinitionFiles([folder]), Keyring((), "host-1"))

    up(project("one/site"))
    with pytest.raises(Blocked, match="one/site"):
        up(project("two/site"))
    up(project("one/site", "B"))


@needs_git
def test_an_edited_clone_deploys(cluster):
    cluster.apply(project("one/site"))  # before it is in Git
    repository("one/site")
    git(".", "clone", "one/site", "two/site")
    assert cluster.apply(project("two/site", "B")) == "changed"
    git(".", "clone", "two/site", "fork/site")
    git("fork/site", "remote", "set-url", "origin", "https://example.com/bob/site")
    assert cluster.apply(project("fork/site", "C")) == "changed"


@needs_git
def test_a_shallow_clone_is_known_by_its_remote(cluster):
    project("laptop/site")
    repository("laptop", "git@example.com:ann/shop.git")
    cluster.apply(Path("laptop/site"))
    git(".", "clone", "--depth=1", Path("laptop").absolute().as_uri(), "ci")
    git("ci", "remote", "set-url", "origin", "https://job:token@example.com/ann/shop")
    assert cluster.apply(project("ci/site", "B")) == "changed"
    assert "token" not in repr(cluster.snapshot.services["site.db"].project.marks)


@needs_git
def test_other_repositories_and_other_folders_of_one_are_other_projects(cluster):
    for folder in ("one/a/site", "one/b/site", "two/a/site"):
        project(folder)
    repository("one", "https://example.com/ann/one")
    repository("two", "https://example.com/ann/two")
    cluster.apply(Path("one/a/site"))
    for folder in ("one/b/site", "two/a/site"):
        with pytest.raises(Blocked):
            cluster.apply(Path(folder))


def test_an_app_with_no_recorded_project_is_known_by_its_services(cluster):
    cluster.snapshot = replace(cluster.snapshot, format=1)
    cluster.apply(project("one/site"))
    assert cluster.snapshot.services["site.db"].project is None
    project("two/site").joinpath("compose.yaml").write_text("services: {db: {image: mysql}}")
    with pytest.raises(Blocked, match="exists with other services"):
        cluster.apply(Path("two/site"))
    assert cluster.apply(project("three/site", "B")) == "changed"


def test_a_removed_projects_data_still_keeps_another_project_out(cluster):
    cluster.snapshot.hosts["a"] = host("a")
    cluster.apply(project("one/site"))
    cluster.snapshot = preview(cluster.snapshot, 1.0).outcome
    removal = edit_for_command("remove", cluster.snapshot.services["site.db"], 2.0)
    cluster.snapshot = preview(snapshot_after(cluster.snapshot, [removal]), 2.0).outcome
    assert cluster.snapshot.services == {}

    with pytest.raises(Blocked, match=r"app site was applied from .*one/site"):
        cluster.apply(project("two/site", "B"))
    assert cluster.apply(project("one/site")) == "created"
