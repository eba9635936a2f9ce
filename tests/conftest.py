import compileall

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = [
    "tests.support.zookeeper",
    "tests.support.containers",
    "tests.support.image",
    "tests.support.testbed",
]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_sessionstart(session):
    """Tests start hundreds of agents and commands. Under PYTHONDONTWRITEBYTECODE, which many
    container images set, each of them would compile the whole product again."""
    for folder in "serviced_sched", "strategies":
        compileall.compile_dir(session.config.rootpath / folder, quiet=1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """`make test` runs two at once. Those that share the Docker engine stay one after another, and
    so do those of one folder, which share fixtures. The Docker ones are slowest, so they lead."""

    def lane(item):
        folder = item.path.relative_to(config.rootpath).parts[1]
        return "docker" if folder == "runtime" or "docker_client" in item.fixturenames else folder

    items.sort(key=lambda item: lane(item) != "docker")
    for item in items:
        item.add_marker(pytest.mark.xdist_group(lane(item)))
