import compileall
import signal

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = [
    "tests.support.zookeeper",
    "tests.support.containers",
    "tests.support.image",
    "tests.support.testbed",
    "tests.support.secure_testbed",
    "tests.support.laptop",
]

# These start first, so that no lane begins a long group when the others are about to finish.
LONGEST_GROUPS = (
    "cluster",
    "docker",
    "network",
    "agent",
    "cli",
    "install",
    "faults",
    "simulation",
    "store",
    "recovery",
    "ensemble",
    "identity",
)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure():
    """Lets the tests' programs obey SIGINT and SIGHUP, even in the background or under nohup.

    A program inherits an ignored signal, but gets the default for one that has a handler.
    """
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_sessionstart(session):
    """Tests start hundreds of agents and commands. Under PYTHONDONTWRITEBYTECODE, which many
    container images set, each of them would compile the whole product again."""
    for folder in "serviced_sched", "strategies":
        compileall.compile_dir(session.config.rootpath / folder, quiet=1)


@pytest.fixture(scope="session", autouse=True)
def _no_contexts_of_the_developer(tmp_path_factory):
    """A test must never send a command to a cluster that the developer has logged in to."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.delenv("SERVICED_SCHED_CONTEXT", raising=False)
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """`make test` runs three lanes on two cores, since tests on Docker mostly wait.

    A lane takes one group of tests at a time. The tests that use this machine's Docker engine are
    one group, and so are the other tests of each folder, which share fixtures. Those of the
    cluster network are a group apart, or the `cluster` group would outlast all the others.
    """

    def group(item):
        folder = item.path.relative_to(config.rootpath).parts[1]
        if folder == "cluster" and item.path.stem.startswith("test_network"):
            return "network"
        return "docker" if folder == "runtime" or "docker_client" in item.fixturenames else folder

    rank = {name: position for position, name in enumerate(LONGEST_GROUPS)}
    items.sort(key=lambda item: rank.get(group(item), len(rank)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))
