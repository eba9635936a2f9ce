import pytest

from serviced_sched.operations.setting_values import SETTINGS

NO = ("--predictive-queue", "no")
UNSET = {"SERVICED_SCHED_SERVER": None}


def test_every_setting_is_a_flag(machine):
    given = dict.fromkeys(SETTINGS, 7) | {"predictive-queue": False, "auto-rebalance": True}
    given |= {"brake-share": 0.5, "network-range": "10.7.0.0/16", "certificate-life": 700_000}
    given |= {"prometheus-url": "http://127.0.0.1:9090"}
    flags = [f"--{name}={value}" for name, value in given.items()]
    assert machine.json("init", "--data-dir", "d", *flags) == given


@pytest.mark.parametrize(("first", "second"), [("yes", "no"), ("no", "yes")])
def test_init_can_be_repeated_but_changes_nothing_that_was_set(machine, first, second):
    def init(*flags, **options):
        return machine.run("init", "--data-dir", "d", *flags, **options)

    shown = init("--predictive-queue", first).out
    refusal = init("--predictive-queue", second, "--max-running-jobs", 3, status=1).err
    assert f"`config set predictive-queue {second}`" in refusal
    assert init("--predictive-queue", first).out == init().out == shown


@pytest.mark.parametrize(
    "words", [("--predictive-queue", "maybe"), ("--server", "a"), ("--zookeeper", "")]
)
def test_bad_input_creates_nothing(machine, words):
    machine.run("init", "--data-dir", "d", *words, status=2)
    assert not (machine.folder / "d").exists()


@pytest.mark.full
def test_init_with_no_cluster_named_prepares_the_next_up(machine):
    machine.run("init", *NO, **UNSET)
    machine.up()
    assert machine.run("config", "get", "predictive-queue").out == "no\n"
    assert "predictive-queue no" in machine.run("status").out
    assert machine.server in machine.run("init", *NO, **UNSET).out
    in_use = machine.folder / "data" / "serviced-sched" / "up"
    assert machine.json("init", "--data-dir", in_use)["predictive-queue"] is False
    machine.run("config", "set", "predictive-queue", "yes")
    assert machine.json("status")["settings"]["predictive-queue"] is True
    assert "config set" in machine.run("init", *NO, status=1).err


def test_init_does_not_fall_back_to_a_folder_if_the_named_agent_is_down(machine):
    machine.run("init", *NO, status=3)
    assert not (machine.folder / "data").exists()
