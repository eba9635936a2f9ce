import io
import os
import shutil
import tarfile
from pathlib import PurePosixPath

import pytest

from serviced_sched.cli.project.mounted_files import MountedFiles
from serviced_sched.model import limits
from serviced_sched.model.errors import BadInput
from serviced_sched.model.local_sources import LocalMount
from serviced_sched.runtime.interface import RuntimeFailure
from serviced_sched.runtime.project_archive import (
    MountPoint,
    list_members,
    stream_for_docker,
    write_archive,
)


@pytest.fixture
def site(tmp_path):
    site = tmp_path / "shop" / "site"
    (site / "empty").mkdir(parents=True)
    (site / "logo.png").write_bytes(bytes(range(256)) * 3)
    (tmp_path / "private").write_text("outside the project")
    return site


def digest_of(path, project=None):
    mount = LocalMount("shop.web", "/a", path, project or path.parent, "here", True, False, None)
    return MountedFiles([mount]).digests[mount]


def unpacked(archive, *mount_points):
    archive.seek(0)
    stream = io.BytesIO(b"".join(stream_for_docker(archive, "7", mount_points)))
    with tarfile.open(fileobj=stream, encoding="utf-8") as files:
        return {
            m.name: files.extractfile(m).read() if m.isfile() else m.linkname or "folder"
            for m in files
        }


def test_a_folder_arrives_whole_and_its_links_carry_nothing(site):
    odd = os.fsdecode(b"caf\xe9 \n" + b"x" * 200)
    (site / odd).touch()
    (site / "out").symlink_to("../../private")
    write_archive(list_members(site, ""), archive := io.BytesIO())
    points = [("empty", True), ("cache/deep", True), ("key.pem", False), ("out/x", True)]
    assert unpacked(archive, *(MountPoint(PurePosixPath(p), f) for p, f in points)) == {
        **dict.fromkeys(("7", "7/empty", "7/cache", "7/cache/deep"), "folder"),
        "7/logo.png": bytes(range(256)) * 3,
        f"7/{odd}": b"",
        "7/out": "../../private",
        "7/key.pem": b"",
    }


def test_the_digest_follows_only_what_a_container_could_notice(site, tmp_path):
    first, clone = digest_of(site), shutil.copytree(site, tmp_path / "clone" / "www")
    os.utime(clone / "logo.png", (0, 0))
    (clone / "logo.png").chmod((site / "logo.png").stat().st_mode | 0o020)
    assert digest_of(clone) == first
    seen = {first}
    for change in (
        lambda: (clone / "logo.png").chmod(0o755),
        lambda: (clone / "logo.png").write_bytes(b"new"),
        lambda: (clone / "logo.png").rename(clone / "logo.gif"),
        lambda: (clone / "empty").rmdir(),
    ):
        change()
        seen.add(digest_of(clone))
    assert len(seen) == 5


def test_a_mounts_own_link_may_not_leave_the_project(site, tmp_path):
    project = site.parent
    (project / "current").symlink_to("site")
    (project / "key").symlink_to(tmp_path / "private")
    (project / "up").symlink_to(tmp_path)
    (tmp_path / "linked").symlink_to(project)
    assert digest_of(project / "current") == digest_of(tmp_path / "linked/site") == digest_of(site)
    assert digest_of(tmp_path / "private", project)  # It is named, as ../private.
    for path in (project / "key", project / "up" / "private"):
        with pytest.raises(BadInput, match=f"leads from {path} to {tmp_path}/private"):
            digest_of(path, project)


def test_what_cannot_be_sent_is_refused_before_anything_is_read(site):
    os.mkfifo(site / "pipe")
    with pytest.raises(BadInput, match="pipe is a socket, a pipe or a device"):
        digest_of(site)
    (site / "pipe").unlink()
    os.truncate(site / "logo.png", limits.PROJECT_FILES_SIZE.most + 1)
    with pytest.raises(BadInput, match="here: is over the limit of 512M"):
        digest_of(site)


FOLDER, LINK, FILE = tarfile.DIRTYPE, tarfile.SYMTYPE, tarfile.REGTYPE


@pytest.mark.parametrize(
    "members",
    [
        [],
        [("files", LINK)],
        [("other", FOLDER)],
        [("files", FOLDER), ("files", LINK)],
        [("files", FOLDER), ("files/../0", FILE)],
        [("files", FOLDER), ("files/..", FOLDER)],
        [("files", FOLDER), ("/files/a", FILE)],
        [("files", FOLDER), ("files/a", LINK), ("files/a/b", FILE)],
        [("files", FOLDER), ("files/a", tarfile.LNKTYPE)],
        [("files", FOLDER), ("files/a", tarfile.BLKTYPE)],
        [("files", FILE), ("files/a", FILE)],
    ],
)
def test_an_archive_that_the_command_line_would_not_write_is_refused(members):
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as files:
        for name, kind in members:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, "elsewhere"
            files.addfile(member)
    with pytest.raises(RuntimeFailure, match="is damaged"):
        unpacked(archive)
