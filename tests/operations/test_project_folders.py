"""A folder that the cluster created for a project keeps its place, wherever the project is."""

from serviced_sched.formats.native.read import parse_definitions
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
    assert apply(snapshot, "/builds/8", "data", app="other")[1] == [("/builds/8/data", True)]


def test_a_path_that_the_hosts_had_already_is_stored_as_before():
    snapshot = Snapshot()
    released = {"app": "shop", "name": "db", "image": "db", "volumes": ["/srv/shop/data:/data"]}
    snapshot.set_service(parse_definitions({"services": [released]}).services[0])
    outcome = apply(snapshot, "/srv/shop", "data", create=False)
    assert outcome == ("unchanged", [("/srv/shop/data", False)])
