"""A misspelt name in a placement rule is refused or gives a warning, with a suggestion."""

from pathlib import Path

import pytest

from serviced_sched.formats.load import load_definitions
from serviced_sched.model.devices import Device
from serviced_sched.model.errors import BadInput
from tests.support.builders import definitions, host
from tests.support.operations import plan_report

TYPO_LABEL = Path(__file__).parents[1] / "data/faults/typo-label.yaml"
DB = {"name": "db", "tags": ["noisy"]}
DISK = {"source": "data", "target": "/data", "size": "1G"}


@pytest.fixture
def zoned(simulate):
    return simulate([host("a", labels={"zone": "a"}, devices=(Device("gpu0", "gpu", "A100"),))])


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"requires": "zoen = a"}, "no host has zoen; did you mean zone?"),
        ({"requires": "labels.zoen != a"}, "did you mean labels.zone?"),
        ({"requires": "free_memroy > 1G"}, "no host has free_memroy; did you mean free_memory?"),
        ({"spread": {"label": "zones", "max_skew": 1}}, "label zones; did you mean zone?"),
        ({"anti_affinity": {"service": "web", "per": "hostname"}}, "did you mean host?"),
        ({"devices": [{"kind": "gpus"}]}, "no host has a gpus; did you mean gpu?"),
        ({"devices": [{"kind": "GPU"}]}, "no host has a GPU; did you mean gpu?"),
        ({"requires": "devices.gpus > 0"}, "no host has devices.gpus; did you mean devices.gpu?"),
        ({"volumes": [DISK | {"requires": "szie > 1G"}]}, "has szie; did you mean size?"),
        ({"anti_affinity": ["dbb"]}, "there is no service dbb; did you mean db?"),
        ({"anti_affinity": ["defualt.db"]}, "did you mean default.db?"),
        ({"affinity": [{"tag": "nosy"}]}, "no service has the tag nosy; did you mean noisy?"),
    ],
)
def test_a_hard_rule_with_a_name_close_to_a_known_one_is_refused(zoned, keys, problem):
    with pytest.raises(BadInput) as refusal:
        zoned.apply(DB, {"name": "web"} | keys)
    assert problem in str(refusal.value)
    assert not zoned.snapshot().services


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"spread": "zones"}, "no host has the label zones; did you mean zone?"),
        ({"requires": "ssd = yes"}, "no host has ssd"),
        ({"requires": "labels.ssd = yes"}, "no host has labels.ssd"),
        ({"anti_affinity": ["default.cache"]}, "there is no service default.cache"),
        (
            {"anti_affinity": {"service": "dbb", "soft": True}},
            "there is no service dbb; did you mean db?",
        ),
        (
            {"devices": [{"kind": "gpu", "models": ["V100"]}]},
            "no host has a gpu of model V100; did you mean A100?",
        ),
        ({"requires": "devices.gpu > 0"}, None),
        (
            {"volumes": [DISK | {"rank": "stripping"}]},
            "no datastore has stripping; did you mean striping?",
        ),
        ({"volumes": [DISK | {"rank": "packing", "requires": "shared = true"}]}, None),
        (
            {"strategy": "rank", "strategy_options": {"by": "laod"}},
            "no host has laod; did you mean load?",
        ),
        ({"requires": "zone = b", "spread": ["zone", "host"], "affinity": ["db"]}, None),
        ({"anti_affinity": "db2", "allow_unknown": "db2"}, None),
    ],
)
def test_any_other_name_that_matches_nothing_gives_a_warning(zoned, keys, warning):
    warnings = zoned.apply(DB, {"name": "web"} | keys)["warnings"]
    assert warnings == ([f"default.web: {warning}"] if warning else [])


def test_plan_and_apply_refuse_each_typo_of_a_file(zoned):
    wanted, _ = load_definitions([TYPO_LABEL])
    with pytest.raises(BadInput) as planned:
        plan_report(zoned.snapshot(), wanted, False, zoned.now)
    with pytest.raises(BadInput) as applied:
        zoned.operator.apply(wanted)
    assert planned.value.problems == applied.value.problems
    assert [p.service for p in planned.value.problems] == ["typo.db", "typo.eu", "typo.pay"]
    assert str(planned.value).endswith("did you mean eu? If ue is right, add `allow_unknown: [ue]`")


def test_a_name_that_the_stored_service_already_has_blocks_no_change(zoned):
    web = {"name": "web", "anti_affinity": "db2"}
    zoned.apply(web)
    zoned.apply(DB)
    assert zoned.apply(web)["changes"][0]["change"] == "unchanged"
    zoned.apply(web | {"image": "v2"})
    zoned.apply({"name": "web"})
    with pytest.raises(BadInput, match="did you mean db"):
        plan_report(zoned.snapshot(), definitions(web), False, zoned.now)
    assert zoned.operator.rollback("web")["changes"][0]["fields"] == ["image", "anti_affinity"]


@pytest.mark.parametrize(
    ("strategy", "message"), [("pack", "pack takes none"), ("rank", "rank has no option 'cpu'")]
)
def test_options_that_a_strategy_does_not_take_are_refused(sim, strategy, message):
    with pytest.raises(BadInput, match=message):
        sim.apply({"name": "web", "strategy": strategy, "strategy_options": {"cpu": 1}})
