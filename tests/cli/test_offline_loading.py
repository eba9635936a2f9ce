import gc

import pytest

from serviced_sched.cli import offline
from serviced_sched.model.errors import BadInput


def test_garbage_collection_pauses_for_the_reading_only_even_if_that_fails(monkeypatch, tmp_path):
    def load(*_):
        raise BadInput(f"collecting: {gc.isenabled()}")

    monkeypatch.setattr(offline, "load_snapshot", load)
    with pytest.raises(BadInput, match="collecting: False"):
        offline.SnapshotFile(tmp_path / "cluster.yaml")
    assert gc.isenabled()
