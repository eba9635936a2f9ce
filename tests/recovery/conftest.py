import json
import shutil

import pytest

from tests.cli.doctor.conftest import Report
from tests.support.local import Machine

WITH_PHRASE = {"SERVICED_SCHED_PASSPHRASE": "correct horse battery"}


@pytest.fixture
def cluster(loopback_cluster):
    return loopback_cluster


@pytest.fixture
def machine(tmp_path):
    (folder := tmp_path / "machine").mkdir()
    with Machine(folder) as machine:
        yield machine


def lose(agent):
    """The machine is gone for good, with its keys."""
    agent.crash()
    shutil.rmtree(agent.flags["data_dir"])


def doctor(agent, *flags, status=0, **options):
    done = agent.run("doctor", *flags, "-o", "json", status=None, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return Report(json.loads(done.stdout))
