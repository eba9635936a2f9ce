import os
import shutil
import socket
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / ".tools" / "bin"


def missing(program, how_to_get_it):
    """Skip the test, except in CI, where every program must be present."""
    message = f"{program} is missing: {how_to_get_it}"
    if os.environ.get("CI") == "true":
        pytest.fail(message, pytrace=False)
    pytest.skip(message)


def program(name):
    """The path of a program that `make test-programs` fetches."""
    found = shutil.which(name, path=TOOLS) or shutil.which(name)
    return found or missing(name, "run `make test-programs`, which needs micromamba and apt-get")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
