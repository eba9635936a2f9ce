import itertools

import pytest

from tests.support.local import IDLE, Machine

_APPS = (f"app{number}" for number in itertools.count())


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path) as machine:
        yield machine


@pytest.fixture(scope="session")
def live(tmp_path_factory):
    """A machine that runs `up` with three hosts. Tests share it, and each uses its own app."""
    with Machine(tmp_path_factory.mktemp("live")) as machine:
        machine.up("--hosts", 3, "--cores", 8, "--memory", "8G")
        yield machine


class App:
    """One test's app on the shared cluster. `app["web"]` is that service's APP.NAME."""

    def __init__(self, machine):
        self.machine, self.name = machine, next(_APPS)

    def __getitem__(self, service):
        return f"{self.name}.{service}"

    def file(self, **services):
        """Writes a definition file.

        Each keyword names an idle service, and gives its extra keys.
        """
        entries = [{"name": name} | IDLE | keys for name, keys in services.items()]
        return self.machine.write(f"{self.name}.json", {"app": self.name, "services": entries})

    def run(self, **services):
        return self.machine.run("apply", self.file(**services), "--wait", "--timeout", 90)

    def instances(self, *names):
        return self.machine.client.instances(*names, app=self.name)

    def services(self):
        rows = self.machine.client.services()
        return {row["service"]: row for row in rows if row["app"] == self.name}

    def remove(self):
        if any(row["state"] != "removed" for row in self.services().values()):
            self.machine.run("remove", "--app", self.name, "--wait", "--timeout", 90)


@pytest.fixture
def app(live):
    app = App(live)
    yield app
    app.remove()


@pytest.fixture
def other_app(live):
    app = App(live)
    yield app
    app.remove()
