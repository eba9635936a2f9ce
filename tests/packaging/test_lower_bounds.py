"""The package works with the oldest version of each dependency that it allows."""

import os
import subprocess
import sys

import pytest
from packaging.requirements import Requirement

from tests.support.image import ROOT, pyproject

TEST_TOOLS = ("pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "jsonschema")
# Together these use every dependency.
TESTS = (
    "tests/agent/dns/test_server.py",
    "tests/api/test_client.py",
    "tests/api/test_routes.py",
    "tests/cli/test_apply.py",
    "tests/cli/test_backup.py",
    "tests/cli/test_completion.py",
    "tests/cli/test_compose_files.py",
    "tests/cli/test_help.py",
    "tests/cli/test_optimize.py",
    "tests/cli/test_schedules.py",
    "tests/cli/test_schema.py",
    "tests/cli/test_secrets.py",
    "tests/cli/test_streams.py",
    "tests/cluster/test_services.py",
    "tests/monitoring/test_metrics.py",
    "tests/security/test_agents.py",
)


def oldest(dependency):
    requirement = Requirement(dependency)
    [bound] = [each.version for each in requirement.specifier if each.operator == ">="]
    return f"{requirement.name}=={bound}"


@pytest.mark.full
@pytest.mark.timeout(1200)
def test_the_oldest_versions_install_together_and_pass(tmp_path, wheel):
    def run(*command):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
        done = subprocess.run(command, cwd=ROOT, env=inherited, capture_output=True, text=True)
        assert done.returncode == 0, f"{done.stdout[-8000:]}{done.stderr[-8000:]}"

    pins = map(oldest, pyproject()["project"]["dependencies"])
    python = tmp_path / "venv" / "bin" / "python"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(python, "-m", "pip", "install", "--only-binary=:all:", wheel, *pins, *TEST_TOOLS)
    options = ("-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 't'}")
    run(python, "-m", "pytest", *options, *TESTS)
