"""A backup holds projects' mounted files, and says so when it cannot."""

import io
import random
import shutil

import pytest

from serviced_sched.operations.builds import backup_files
from serviced_sched.runtime.blob_folder import BlobFolder
from serviced_sched.store import backup as backup_file
from tests.support.artifacts import ArtifactCluster, Image, digest, stored_blobs

# The present version is the larger, and neither can be compressed.
OLD, PRESENT = random.Random(1).randbytes(1000), random.Random(2).randbytes(2000)


@pytest.fixture
def cluster(tmp_path):
    with ArtifactCluster(tmp_path, has_identities=False) as cluster:
        cluster.start("s1", "scheduler")
        client = cluster.client("s1")
        image = Image((b"layer",)).send(client)
        for content in OLD, PRESENT:
            client.upload_blob("shop", digest(content), io.BytesIO(content))
            image.apply(client, project_files=[{"target": "/www", "digest": digest(content)}])
        yield cluster


def take_and_restore(cluster, folder, passphrase=None):
    """Returns the blobs that a restore gives a new scheduler, and the backup's warnings."""
    data = cluster.client("s1").backup(passphrase)
    backup = backup_file.decode(io.BytesIO(data), "backup", lambda: passphrase)
    blobs = BlobFolder(folder / "new")
    shutil.rmtree(blobs.path, ignore_errors=True)
    assert backup_files.restore_files(backup, blobs) == []
    return stored_blobs(blobs), backup_files.warnings_of_backup(backup)


def test_a_backup_has_the_files_of_each_version_and_first_the_present_ones(
    cluster, tmp_path, monkeypatch
):
    assert take_and_restore(cluster, tmp_path) == ({OLD, PRESENT}, [])
    monkeypatch.setattr(backup_files, "MAX_BYTES", 2500)
    assert take_and_restore(cluster, tmp_path) == ({PRESENT}, [])
    monkeypatch.setattr(backup_files, "MAX_BYTES", 1500)
    blobs, [warning] = take_and_restore(cluster, tmp_path)
    assert blobs == {OLD}
    assert warning.startswith("the backup lacks mounted files of shop")


@pytest.mark.full
def test_an_encrypted_backup_has_the_files_too(cluster, tmp_path):
    assert take_and_restore(cluster, tmp_path, "a long enough phrase") == ({OLD, PRESENT}, [])
