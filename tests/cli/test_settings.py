import pytest

from serviced_sched.operations.setting_values import SETTINGS


@pytest.fixture
def file(machine):
    document = {
        "settings": {"auto_rebalance": True},
        "hosts": [{"name": "a"}],
        "jobs": [{"kind": "drain", "host": "a"}],
    }
    return machine.write("cluster.json", document)


def test_get_prints_one_bare_value_and_list_prints_every_meaning(machine, file):
    assert machine.run("config", "get", "auto_rebalance", "--cluster", file).out == "yes\n"
    tables = {machine.run("--cluster", file, "config", *w).out for w in ([], ["get"], ["list"])}
    [table] = tables
    assert all(setting.about in table for setting in SETTINGS.values())


@pytest.mark.parametrize("position", [0, 1, 2])
def test_common_options_may_come_before_any_word(machine, file, position):
    def report(*words):
        options = ["--cluster", file, "-o", "json"]
        return machine.run(*words[:position], *options, *words[position:]).json

    assert report("config", "get")["auto-rebalance"] is True
    assert report("jobs", "list") == report("jobs") != []


def test_a_subcommand_that_changes_something_refuses_a_snapshot(machine, file):
    for words in (["config", "set", "auto-rebalance", "no"], ["jobs", "cancel", "1"]):
        refusal = machine.run("--cluster", file, *words, status=2).err
        assert f"{words[0]} {words[1]} does not take --cluster" in refusal


def test_a_setting_is_stored_and_a_bad_one_is_not(live):
    assert live.run("config", "set", "rebalance-settle", "10m").out == "rebalance-settle is 600\n"
    assert "rebalance-settle: " in live.run("config", "set", "rebalance-settle", "x", status=2).err
    assert "did you mean" in live.run("config", "set", "rebalance-setle", "1", status=2).err
    assert live.run("config", "get", "rebalance-settle").out == "600\n"


@pytest.mark.parametrize("verb", ["show", "watch", "cancel"])
def test_an_unknown_job_is_bad_input_and_an_absent_agent_is_not_waited_for(live, verb):
    assert "no job" in live.run("jobs", verb, "9999", status=2).err
    live.run("jobs", verb, "1", "--server", live.deaf_address, status=3)
