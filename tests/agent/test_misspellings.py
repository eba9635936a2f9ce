import pytest

from serviced_sched.model.devices import Device
from serviced_sched.model.errors import BadInput
from tests.support.builders import host

DISK = {"source": "data", "target": "/data", "size": "1G"}


@pytest.mark.parametrize(
    ("keys", "warning"),
    [
        ({"requires": "zoen = a"}, "no host has zoen; did you mean zone?"),
        ({"requires": "free_memroy > 1G"}, "no host has free_memroy; did you mean free_memory?"),
        ({"spread": "zones"}, "no host has the label zones; did you mean zone?"),
        ({"devices": [{"kind": "gpus"}]}, "no host has a gpus; did you mean gpu?"),
        ({"devices": [{"kind": "GPU"}]}, "no host has a GPU; did you mean gpu?"),
        ({"devices": [{"kind": "gpu", "models": ["T4"]}]}, "no host has a gpu of model T4"),
        ({"requires": "devices.gpus > 0"}, "no host has devices.gpus; did you mean devices.gpu?"),
        ({"requires": "devices.gpu > 0"}, None),
        ({"spread": "hostname"}, "no host has the label hostname; did you mean host?"),
        (
            {"volumes": [DISK | {"requires": "szie > 1G"}]},
            "no datastore has szie; did you mean size?",
        ),
        (
            {"volumes": [DISK | {"rank": "stripping"}]},
            "no datastore has stripping; did you mean striping?",
        ),
        ({"volumes": [DISK | {"rank": "packing", "requires": "shared = true"}]}, None),
        ({"anti_affinity": ["dbb"]}, "there is no service dbb; did you mean db?"),
        ({"affinity": [{"tag": "nosy"}]}, "no service has the tag nosy; did you mean noisy?"),
        (
            {"strategy": "rank", "strategy_options": {"by": "laod"}},
            "no host has laod; did you mean load?",
        ),
        ({"requires": "zone = b", "spread": ["zone", "host"], "affinity": ["db"]}, None),
    ],
)
def test_a_name_that_matches_nothing_is_warned_of(simulate, keys, warning):
    sim = simulate([host("a", labels={"zone": "a"}, devices=(Device("gpu0", "gpu"),))])
    warnings = sim.apply({"name": "db", "tags": ["noisy"]}, {"name": "web"} | keys)["warnings"]
    assert warnings == ([f"default.web: {warning}"] if warning else [])


@pytest.mark.parametrize(
    ("strategy", "message"), [("pack", "pack takes none"), ("rank", "rank has no option 'cpu'")]
)
def test_options_that_a_strategy_does_not_take_are_refused(sim, strategy, message):
    with pytest.raises(BadInput, match=message):
        sim.apply({"name": "web", "strategy": strategy, "strategy_options": {"cpu": 1}})
