import subprocess

import pytest

from tests.support.programs import missing
from tests.support.testbed import source_tree

RELEASE = "5c49b3b"  # version 0.1.0


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """The source tree of the earlier release."""
    try:
        return source_tree(RELEASE, tmp_path_factory.mktemp("release"))
    except subprocess.CalledProcessError:
        return missing(f"commit {RELEASE}", "git fetch --unshallow")
