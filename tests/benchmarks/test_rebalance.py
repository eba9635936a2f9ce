from pathlib import Path

import pytest

from benchmarks import rebalance as benchmark
from serviced_sched.formats.load import load_snapshot
from tests.support.operations import rebalance_report
from tests.support.programs import program

FOLDER = Path(__file__).parents[1] / "data" / "ganeti"


@pytest.fixture
def hbal():
    program("hbal")


def test_the_score_matches_hbal_and_ends_well_below_what_hbal_reaches(hbal):
    path = FOLDER / "skew-20-200.data"
    report = rebalance_report(load_snapshot(path)[0], 0, 50)
    moves = [(move["service"], move["from"], move["to"]) for move in report["moves"]]
    before, after = path.read_text(), benchmark.apply_moves(path.read_text(), moves)
    assert report["score_before"] == pytest.approx(benchmark.hbal_score(before), abs=1e-7)
    assert report["score_after"] == pytest.approx(benchmark.hbal_score(after), abs=1e-7)
    assert len(moves) <= 50
    assert report["score_after"] < 0.85 * 0.10475349  # hbal's own, in 50 moves


def test_a_move_that_does_not_fit_is_noticed():
    text = "g\n\na|9|0|1\nb|9|0|3\n\nbig|4|0|1|running|Y|a\n\n"
    with pytest.raises(ValueError, match="big cannot move"):
        benchmark.apply_moves(text, [("big", "a", "b")])


@pytest.mark.full
def test_rebalance_beats_hbal_by_the_margin(hbal):
    assert benchmark.main([str(FOLDER)]) == 0
