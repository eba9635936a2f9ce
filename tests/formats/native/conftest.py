from pathlib import Path
from textwrap import dedent

import pytest

from serviced_sched.formats.load import load_definitions
from serviced_sched.model.errors import BadInput


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file into the current directory, so that messages show its bare name."""
    monkeypatch.chdir(tmp_path)

    def write(text, name="shop.yaml"):
        Path(name).write_bytes(dedent(text).removeprefix("\n").encode())
        return Path(name)

    return write


@pytest.fixture
def read(write):
    return lambda text, name="shop.yaml": load_definitions([write(text, name)])[0]


@pytest.fixture
def problems(read):
    def problems(text, name="shop.yaml"):
        with pytest.raises(BadInput) as caught:
            read(text, name)
        return [str(problem) for problem in caught.value.problems]

    return problems


@pytest.fixture
def service(read):
    """Returns a function that reads a service from its keys, given as the inside of a YAML map."""
    return lambda keys: read(f"services: [{{name: web, {keys}}}]").services[0]
