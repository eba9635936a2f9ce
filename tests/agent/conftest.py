import pytest

from tests.support.simulation import Simulation


@pytest.fixture
def simulate(tmp_path):
    made = []

    def make(hosts="abc", kind=Simulation):
        made.append(kind(tmp_path, hosts))
        return made[-1]

    yield make
    for simulation in made:
        simulation.database.close()


@pytest.fixture
def sim(simulate):
    return simulate()
