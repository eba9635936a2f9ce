import json
from pathlib import Path

import pytest

from serviced_sched.formats.serviced.read import read_template


@pytest.fixture
def read_web():
    """Reads an app whose only service has these fields. Returns the service and the warning."""

    def read(**fields):
        web = {"Name": "web", "Command": "serve", "ImageID": "shop/web:1", "Instances": {"Min": 1}}
        root = {"Name": "shop", "Services": [web | fields]}
        definitions, warnings = read_template(root, Path("shop.json"))
        return definitions.services[0], "".join(warnings)

    return read


@pytest.fixture
def write_tree(tmp_path):
    """Writes files under a root called shop: bytes as they are, anything else as JSON."""

    def write(files):
        for name, content in files.items():
            path = tmp_path / "shop" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(
                content if isinstance(content, bytes) else json.dumps(content).encode()
            )
        return tmp_path / "shop"

    return write
