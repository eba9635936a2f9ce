from contextlib import ExitStack

import pytest

from serviced_sched.client import config
from tests.client.schedulers import Schedulers
from tests.support.local import Machine


@pytest.fixture
def laptop(tmp_path, monkeypatch):
    """A machine that names no cluster. A `Client` in this process uses its folders too."""
    (tmp_path / "laptop").mkdir()
    with Machine(tmp_path / "laptop") as machine:
        del machine.env[config.SERVER_VARIABLE]
        monkeypatch.setattr(config, "DEFAULT_LISTEN", machine.deaf_address)
        for name in config.OVERRIDING_VARIABLES:
            monkeypatch.delenv(name, raising=False)
        for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME"):
            monkeypatch.setenv(name, machine.env[name])
        yield machine


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Two schedulers that tests share, and so must leave whole."""
    with Schedulers(tmp_path_factory.mktemp("schedulers"), 2) as cluster:
        yield cluster


@pytest.fixture
def own_cluster(tmp_path):
    with ExitStack() as stack:
        yield lambda count: stack.enter_context(Schedulers(tmp_path, count))


@pytest.fixture
def log_in(laptop):
    def log_in(cluster, *arguments, address=None, **options):
        words = (address or cluster.first.address, "--ca-fingerprint", cluster.fingerprint)
        options = {"stdin": cluster.token} | options
        return laptop.run("login", *words, "--context", "prod", *arguments, **options)

    return log_in
