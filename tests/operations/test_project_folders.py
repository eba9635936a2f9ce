"""A folder that the cluster created for a project keeps its place, wherever the project is."""

import pytest

from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.model.errors import BadInput
from serviced_sched.model.snapshot import Snapshot
from serviced_sched.operations.edits import edits_for_apply


def apply(snapshot, checkout, *paths, create=True, app="shop"):
    """Applies a service that mounts these paths. Returns the outcome and the stored mounts."""
    volumes = [
        {"source": f"{checkout}/{p}", "target": f"/{p}", "project_path": p, "create": create}
        for p in paths
    ]
    document = {"app": app, "services": [{"name": "db", "image": "db", "volumes": volumes}]}
    [edit] = edits_for_apply(snapshot, parse_definitions(document), False, 0.0)
    snapshot.set_service(edit.after)
    return edit.outcome, [(v.source, v.create) for v in edit.after.task.volumes]


def test_another_checkout_finds_the_same_data():
    snapshot, data = Snapshot(), ("/home/ann/shop/data", True)
    assert apply(snapshot, "/home/ann/shop", "data") == ("created", [data])
    assert apply(snapshot, "/builds/7", "data") == ("unchanged", [data])
    # The laptop's folder has gained files, as after `docker compose up`.
    assert apply(snapshot, "/home/ann/shop", "data", create=False) == ("unchanged", [data])
    inner = "/home/ann/shop/data/wal", True
    assert apply(snapshot, "/builds/8", "data", "data/wal") == ("changed", [data, inner])


def test_two_apps_that_are_applied_from_one_path_do_not_share_data():
    snapshot = Snapshot()
    assert apply(snapshot, "/workspace", "data")[1] == [("/workspace/data", True)]
    for outcome in "created", "unchanged":
        apart = outcome, [("/workspace-blog/data/db", True)]
        assert apply(snapshot, "/workspace", "data/db", app="blog") == apart
    assert apply(snapshot, "/workspace", "logs", app="wiki")[1] == [("/workspace/logs", True)]


def test_the_parent_of_a_created_folder_does_not_stand_in_for_one_with_files():
    snapshot = Snapshot()
    apply(snapshot, "/shop", "site/uploads")
    with pytest.raises(BadInput, match="/shop/site would be there without your files"):
        apply(snapshot, "/shop", "site", "site/uploads", create=False)


def test_a_path_that_the_hosts_had_already_is_stored_as_before():
    snapshot = Snapshot()
    released = {"app": "shop", "name": "db", "image": "db", "volumes": ["/srv/shop/data:/data"]}
    snapshot.set_service(parse_definitions({"services": [released]}).services[0])
    outcome = apply(snapshot, "/srv/shop", "data", create=False)
    assert outcome == ("unchanged", [("/srv/shop/data", False)])
    # Another app's use of the path does not take this one away from its data.
    snapshot.set_service(parse_definitions({"services": [released | {"app": "b"}]}).services[0])
    assert apply(snapshot, "/srv/shop", "data")[1] == [("/srv/shop/data", True)]
