import io
import tarfile

import pytest

from benchmarks import packing as benchmark

ITEMS = [(6, 1, 5), (4, 9, 5), (3, 3, 0), (7, 7, 10)]
INSTANCE = benchmark.Instance("New", "class1_4_3_0", 2, 3, (10, 10, 10), ITEMS)


def test_it_runs_both_operations_on_each_family(tmp_path, capsys):
    text = "3\n10 10 10\n4\n" + "".join(f"{a} {b} {c} 1\n" for a, b, c in ITEMS)
    for name in "data", "results_data":
        (tmp_path / name).mkdir()
    for family in benchmark.FAMILIES:
        rows = "instance_name\tOPT\tbest_overall\nclass1_4_3_0\t2\t3\nclass2_4_3_0\t-1\t3\n"
        (tmp_path / "results_data" / f"{family}_summary_known.csv").write_text(rows)
        with tarfile.open(tmp_path / "data" / f"{family}_instances.tar.gz", "w:gz") as archive:
            member = tarfile.TarInfo("class1/class1_4_3_0.vbp")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    assert benchmark.main([str(tmp_path), "--clock", "cpu", "--hosts", "2"]) == 0
    summary = "all (3 instances): published 50.00%, plan 0.00%, consolidate 0.00%"
    assert summary in capsys.readouterr().out


def test_a_negative_size_counts_as_zero():
    assert benchmark.parse_instance("3\n9 9 9\n1\n4 5 -2 2\n") == ((9, 9, 9), [(4, 5, 0)] * 2)


def test_a_wrong_packing_is_noticed():
    with pytest.raises(ValueError, match="a is overfull"):
        benchmark.count_hosts(INSTANCE, dict(enumerate("abca")))
    with pytest.raises(ValueError, match="not every item"):
        benchmark.count_hosts(INSTANCE, dict(enumerate("aab")))


def test_a_move_that_comes_too_early_is_noticed():
    placed, moves = dict(enumerate("abac")), [(2, "a", "c"), (1, "b", "a")]
    assert benchmark.apply_moves(INSTANCE, placed, moves) == dict(enumerate("aacc"))
    with pytest.raises(ValueError, match="a is overfull"):
        benchmark.apply_moves(INSTANCE, placed, moves[::-1])
