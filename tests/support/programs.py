import os
import socket

import pytest


def missing(program, how_to_get_it):
    """Skip the test, except in CI, where every program must be present."""
    message = f"{program} is missing: {how_to_get_it}"
    if os.environ.get("CI") == "true":
        pytest.fail(message, pytrace=False)
    pytest.skip(message)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
