import json

import numpy as np
import pytest

from benchmarks import recommend


def test_slack_is_weighted_by_size_and_an_excess_makes_up_for_none():
    use = np.array([[5.0, 15.0], [15.0, 15.0]])
    assert recommend.judge(np.array([10.0, 30.0]), use) == (43.75, 50.0, 25.0)


def test_it_learns_from_the_first_half_and_keeps_a_job_in_one_part(tmp_path):
    for day in range(1, 9):
        (tmp_path / f"vm_7_{day}").write_text("10 50\n" * 144 + "10 55\n" * 144)
    recommend.main([str(tmp_path), "--json", str(tmp_path / "out")])
    rows = json.loads((tmp_path / "out").read_text())
    assert len({row["part"] for row in rows} - {"all"}) == 1
    exceeding = {row["method"]: row["exceeding"] for row in rows if row["resource"] == "memory"}
    assert exceeding == {"peak + 15%": 0, "recommend": 100}


def test_a_folder_without_traces_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        recommend.main([str(tmp_path)])
    assert "unpack" in capsys.readouterr().err
