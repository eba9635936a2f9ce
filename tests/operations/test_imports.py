"""Tests the errors and warnings about a service's `imports`."""

import pytest
from msgspec.structs import replace

from serviced_sched.model.errors import BadInput
from serviced_sched.model.network import HostNetwork, NetworkUse
from serviced_sched.operations.edits import edits_for_apply, snapshot_after
from serviced_sched.operations.validation import check_changes
from serviced_sched.operations.warnings import find_warnings
from tests.support.builders import cluster, definitions, host

TUNNEL = HostNetwork("wireguard", "key", 4981)
APP = definitions({"name": "db"}, *({"name": name, "imports": ["db:1"]} for name in ("api", "web")))
DB, _, WEB = APP.services


def warnings(*hosts):
    snapshot = cluster(hosts)
    edits = edits_for_apply(snapshot, APP, False, 0)
    return find_warnings(snapshot_after(snapshot, edits), edits)


@pytest.mark.parametrize(
    ("exporter", "message"),
    [
        (replace(DB, name="dbs"), "app default has no service db; did you mean dbs"),
        (replace(DB, state="removed"), "it imports from db; remove both"),
        (replace(DB, task=replace(DB.task, networks=(NetworkUse("back"),))), "shares no network"),
    ],
)
def test_an_import_must_lead_to_a_service_on_its_network(exporter, message):
    with pytest.raises(BadInput, match=message):
        check_changes(cluster("a", [exporter, WEB]), [WEB], [])


def test_one_warning_names_the_hosts_on_which_imports_have_no_effect():
    [warning] = warnings(host("a", network=TUNNEL), host("b"), host("c"))
    assert warning.startswith("the imports of default.api, default.web have no effect on b, c:")


def test_there_is_no_warning_about_a_host_that_cannot_run_the_importer():
    others = host("b", pool="other"), host("c", runtimes=("process",))
    assert warnings(host("a", network=TUNNEL), *others) == []
