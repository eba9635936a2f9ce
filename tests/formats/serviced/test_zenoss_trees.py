"""Source trees as Zenoss publishes them.

Set ZENOSS_SERVICE to a checkout of github.com/zenoss/zenoss-service to convert its products.
"""

import os
from pathlib import Path

import pytest

from serviced_sched.formats.load import convert, load_definitions
from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.model.task import ConfigFile

FAULTS = Path(__file__).parents[2] / "data" / "faults"
PRODUCTS = ("core", "core.full", "cse", "resmgr", "resmgr.lite")


def test_an_entry_under_another_key_gives_its_mode_to_the_file_in_configs():
    definitions, _ = load_definitions([FAULTS / "serviced-config-key"])
    [service] = definitions.services
    assert service.task.configs == (ConfigFile("/opt/app.yml", "a: 1\n", 0o664),)


@pytest.mark.parametrize("product", PRODUCTS)
def test_a_product_tree_converts_to_a_file_that_reads_back(product):
    if not (checkout := os.environ.get("ZENOSS_SERVICE")):
        pytest.skip("ZENOSS_SERVICE does not name a checkout of zenoss/zenoss-service")
    tree = Path(checkout, "services", f"Zenoss.{product}")
    document, _ = convert(tree)
    services = parse_definitions(document).services
    assert sum(bool(service.task.imports) for service in services) > 20
    assert services == load_definitions([tree])[0].services
