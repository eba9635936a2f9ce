import pytest

from tests.packaging.distributions import build_wheel
from tests.support.image import copy_of_source


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    return build_wheel(copy_of_source(folder / "source"), folder / "dist")
