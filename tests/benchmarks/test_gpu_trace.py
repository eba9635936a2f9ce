import json

import pytest

from benchmarks import gpu_trace
from benchmarks.gpu_trace import BrokenPlan, Node, Pod
from serviced_sched.model.assignment import Assignment
from serviced_sched.model.devices import device_claim

NODES = """sn,cpu_milli,memory_mib,gpu,model
a,32000,65536,4,T4
b,32000,65536,2,P100
"""
PODS = """name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec
none,1000,1024,0,0,
half,1000,1024,1,500,
picky,1000,1024,1,1000,P100|P100
pair,1000,1024,2,1000,
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "openb_node_list_gpu_node.csv").write_text(NODES)
    (tmp_path / "openb_pod_list_default.csv").write_text(PODS)
    return tmp_path


@pytest.mark.parametrize("options", [[], ["--one-at-a-time"], ["--strategy", "pack"]])
def test_reports_each_seed_and_the_mean(folder, capsys, options):
    gpu_trace.main([str(folder), "--seeds", "1", "2", "--json", str(folder / "out"), *options])
    report = json.loads((folder / "out").read_text())
    percents = [report["seeds"][seed]["allocation_percent"] for seed in "12"]
    assert all(50 <= percent <= 100 for percent in percents)
    assert report["mean"]["allocation_percent"] == pytest.approx(sum(percents) / 2)
    assert list(report["mean"]["dropped"]) == ["0", "share", "1", "2"]
    assert f"{sum(percents) / 2:.2f}%" in capsys.readouterr().out.splitlines()[2]


def test_a_missing_list_is_named(folder, capsys):
    with pytest.raises(SystemExit):
        gpu_trace.main([str(folder), "--pods", "other"])
    assert "openb_pod_list_other.csv" in capsys.readouterr().err


@pytest.mark.parametrize("listed", [3, 30])
def test_arrivals_stop_at_130_percent(listed):
    assert len(gpu_trace.arrivals([Pod(1, 1, 1, 1000, ())] * listed, 10_000, 1)) == 13


@pytest.mark.parametrize(
    ("second", "claims", "message"),
    [
        (Pod(3, 1, 0, 0, ()), {}, "does not fit"),
        (Pod(1, 3, 0, 0, ()), {}, "does not fit"),
        (Pod(1, 1, 1, 600, ("P100",)), {"gpu1": 600}, "does not fit"),
        (Pod(1, 1, 1, 600, ()), {"gpu0": 600}, "overfills a GPU"),
        (Pod(1, 1, 1, 600, ()), {"gpu1": 500}, "not given the GPUs"),
        (Pod(1, 1, 1, 600, ()), None, "would have fitted"),
    ],
)
def test_the_check_finds_a_broken_plan(second, claims, message):
    def assignment(shares):
        device_claims = tuple(device_claim(*share) for share in shares.items())
        return Assignment("pod", 0, "a", 1, "", claims=device_claims)

    placed = {0: assignment({"gpu0": 600})} | ({} if claims is None else {1: assignment(claims)})
    with pytest.raises(BrokenPlan, match=message):
        gpu_trace.check([Node("a", 3, 3, 2, "T4")], [Pod(1, 1, 1, 600, ()), second], placed)
