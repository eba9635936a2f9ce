import os
from pathlib import Path
from textwrap import dedent
from unittest import mock

import pytest

from serviced_sched.formats.compose.project import ComposeOptions
from serviced_sched.formats.load import load_definitions
from serviced_sched.model.errors import BadInput


class Folder:
    """A Compose project in the current folder, which is called `shop`."""

    def write(self, files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(text if isinstance(text, bytes) else dedent(text).encode())

    def load(self, *paths, **options):
        """Returns the services by name, and sets `definitions` and `warning`."""
        paths = [Path(path) for path in paths or ["."]]
        self.definitions, warnings = load_definitions(paths, ComposeOptions(**options))
        self.warning = "\n".join(warnings)
        return {service.name: service for service in self.definitions.services}

    def refusal(self, *paths, **options):
        """Returns the error message that loading gives."""
        with pytest.raises(BadInput) as caught:
            self.load(*paths, **options)
        return str(caught.value)

    def write_web(self, keys, rest=""):
        """Writes a service `web` with these keys, which start on line 4."""
        lines = "".join(f"    {line}\n" for line in keys.splitlines())
        self.write({"compose.yaml": f"services:\n  web:\n    image: web\n{lines}{rest}"})

    def web(self, keys, rest=""):
        self.write_web(keys, rest)
        return self.load()["web"]


@pytest.fixture
def shop(tmp_path, monkeypatch):
    (tmp_path / "shop").mkdir()
    monkeypatch.chdir(tmp_path / "shop")
    kept = {name: value for name, value in os.environ.items() if name.startswith(("PATH", "CI"))}
    with mock.patch.dict(os.environ, kept | {"HOME": str(tmp_path)}, clear=True):
        yield Folder()
