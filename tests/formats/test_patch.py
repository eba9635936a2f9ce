"""Each patch is applied by a real tool, and the files are then read as `apply` reads them."""

import json
import subprocess
from pathlib import Path

import pytest
from msgspec.structs import replace

from serviced_sched.formats.compose.project import NO_OPTIONS
from serviced_sched.formats.load import load_definitions
from serviced_sched.formats.patch.diff import unified_diff
from serviced_sched.formats.patch.reservations import ReservationFiles
from serviced_sched.model.errors import BadInput

M = 1024**2
SIZE = {"cpu": 250, "memory": 300 * M}
GIT = ("git", "apply", "--whitespace=nowarn")
PATCH = ("patch", "-p1", "--binary", "--fuzz=0", "--batch")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "shop").mkdir()
    monkeypatch.chdir(folder)


def patch(files, paths=None, tool=GIT, wanted=None):
    """Resizes `web`, checks that nothing else has changed, and returns the files' texts."""
    for name, text in files.items():
        Path(name).write_bytes(text.encode())
    paths = [Path(name) for name in paths or [next(iter(files))]]
    before = load_definitions(paths)[0].services
    wanted = wanted or {each.key: SIZE for each in before if each.name == "web"}
    edited, warnings = ReservationFiles(paths, NO_OPTIONS).with_reservations(wanted)
    assert edited
    assert not warnings
    assert {name: Path(name).read_bytes().decode() for name in files} == files
    diff, folder = unified_diff(edited)
    subprocess.run(tool, input=diff, cwd=folder, check=True)
    after = load_definitions(paths)[0].services
    assert after == tuple(replace(each, **wanted.get(each.key, {})) for each in before)
    assert ReservationFiles(paths, NO_OPTIONS).with_reservations(wanted) == ({}, [])
    return [Path(name).read_bytes().decode() for name in files]


def versions(text):
    """Splits a text whose lines start with ' ', '-' or '+' into the old and the new one."""
    lines = text.lstrip("\n").splitlines(keepends=True)
    return ["".join(line[1:] for line in lines if line[0] != other) for other in "+-"]


EDITS = {
    "native": """
 # Café ☕
 services:
   - name: web   # the shop
-    memory: "2G"  # a guess
+    memory: "300M"  # a guess
     image: nginx # pinned
+    cpu: 0.25
   # The database.
   - {name: db, image: pg, memory: 2G}
""",
    "native, on one line": """
-services: [{name: db, image: a, labels: {a: é}}, {name: web, image: a, cpu: 1,}]
+services: [{name: db, image: a, labels: {a: é}}, {name: web, image: a, memory: 300M, cpu: 0.25,}]
""",
    "after a block of text": """
 services:
 - name: web
   image: nginx
   command: |
     sleep 1
+  cpu: 0.25
+  memory: 300M
 - name: db
   image: pg
""",
    "compose": """
 services:
     web:
         image: nginx
         deploy:
             replicas: 2  # for now
+            resources:
+                reservations:
+                    cpus: 0.25
+                    memory: 300M
     # The database.
     db:
         image: pg
""",
    "compose, where deploy would change the ports and restarts": """
 services:
   web:
     image: nginx
     ports:
       - 80:80  # http
+    x-serviced-sched:
+      cpu: 0.25
+    mem_reservation: 300M
""",
    "compose, with the older key": """
 services:
   web:
     image: nginx
-    mem_reservation: 1g
+    mem_reservation: 300M
     deploy:
       resources:
         limits: {memory: 2G}
+        reservations:
+          cpus: 0.25
""",
    "compose, with both keys": """
 services:
   web:
     image: nginx
-    mem_reservation: 1g
-    deploy: {resources: {reservations: {cpus: '1', memory: 1g}}}
+    mem_reservation: 300M
+    deploy: {resources: {reservations: {cpus: '0.25', memory: 300M}}}
""",
    "compose, with native keys": """
 services:
   web:
     image: nginx
-    x-serviced-sched: {cpu: 1, memory: 1G}
+    x-serviced-sched: {cpu: 0.25, memory: 300M}
""",
    "a shared default": """
 x-base: &base
   image: nginx
   deploy:
     replicas: 2
     resources: &small
       limits: {memory: 1G}
 services:
   web:
     <<: *base
+    deploy:
+      replicas: 2
+      resources:
+        <<: *small
+        reservations:
+          cpus: 0.25
+          memory: 300M
   db: *base
""",
    "an anchor that the limit uses": """
 services:
   - name: web
     image: nginx
     cpu: 0.25
-    memory: &size 1G
-    limits: {memory: *size}
+    memory: 300M
+    limits: {memory: &size 1G}
""",
    "a service that another one merges": """
 services:
   - &web
     name: web
     image: nginx
-    memory: 1G
+    memory: 300M
+    cpu: 0.25
   - <<: *web
     name: db
+    cpu: 0
+    memory: 1G
""",
}


@pytest.mark.parametrize("name", EDITS)
def test_only_the_reservations_change(name):
    before, after = versions(EDITS[name])
    assert patch({"a.yaml": before}) == [after]


@pytest.mark.parametrize("tool", [GIT, PATCH])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.rstrip(),
        lambda text: f"---\n{text}...\n",
    ],
)
def test_a_file_keeps_the_way_in_which_it_was_saved(save, tool):
    for name in ("native", "native, on one line", "compose, with the older key"):
        before, after = map(save, versions(EDITS[name]))
        assert patch({"my shop.yaml": before}, tool=tool) == [after]


@pytest.mark.parametrize(
    "rest",
    [
        "web: {image: a, deploy: {resources: }}",
        "web: {image: a, deploy: {}}",
        "web:\n    image: a\n    deploy:\n      resources:\n    init: true",
        "web:\n    image: a\n    deploy:\n      resources: # later\n",
        "web:\n    image: a\n    deploy:\n      resources: !reset null",
        "web:\n    image: a\n    command: |\n      sleep 1",
        "db: &db {image: a, deploy: {labels: [a=b, 'c=d, e']}}\n  web: *db",
        "web: &web {image: a}\n  db: *web\n  log: {<<: [*web]}",
        "web: {image: a, deploy: &d {replicas: 2}}\n  db: {image: a, deploy: *d}",
        "web: {image: a, mem_reservation: 1G}\n  db: {extends: web}\n  log: {extends: db}",
        "db: {image: a, mem_reservation: 1G}\n  web: {extends: db}",
    ],
)
def test_other_shapes_of_a_compose_file(rest):
    patch({"compose.yaml": f"services:\n  {rest}"})


def test_a_service_is_changed_in_the_last_file_that_has_it():
    base = "include: [db.yaml]\nservices:\n  web: {image: a, mem_reservation: 1G}\n"
    files = {
        "compose.yaml": base,
        "compose.override.yaml": "services:\n  web:\n    init: true\n",
        "db.yaml": "services:\n  db: {image: a}\n",
    }
    texts = patch(files, ["."], wanted={"shop.web": SIZE, "shop.db": {"memory": 1024 * M}})
    assert texts[0] == base
    assert "mem_reservation: 300M" in texts[1]
    assert "mem_reservation: 1G" in texts[2]


@pytest.mark.parametrize("indent", [None, 2, "\t"])
@pytest.mark.parametrize("services", [[{"name": "web", "image": "a"}], {"web": {"image": "a"}}])
def test_json_stays_json(services, indent):
    [text] = patch({"a.json": json.dumps({"services": services}, indent=indent)})
    assert "300M" in str(json.loads(text))


def test_a_file_outside_the_current_folder_is_patched_from_its_own():
    patch({"../a.yaml": versions(EDITS["native"])[0]}, tool=PATCH)


def test_a_variable_is_left_to_its_owner():
    Path("a.yaml").write_text("services:\n  web:\n    image: a\n    mem_reservation: ${SIZE:-1G}\n")
    files = ReservationFiles([Path("a.yaml")], NO_OPTIONS)
    edited, [warning] = files.with_reservations({"shop.web": SIZE})
    assert warning.startswith("a.yaml:4: ")
    assert "set that to 300M" in warning
    [(_, after)] = edited.values()
    assert b"${SIZE:-1G}" in after
    assert b"cpu: 0.25" in after


def test_a_patch_that_would_change_something_else_is_refused():
    Path("b.yaml").write_text(
        "services:\n  web:\n    image: a\n"
        "    deploy: {resources: {reservations: &r {memory: 1G}, limits: *r}}\n"
    )
    with pytest.raises(BadInput, match="more than the reservations"):
        ReservationFiles([Path("b.yaml")], NO_OPTIONS).with_reservations({"shop.web": SIZE})


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("-", "is not a file"),
        ("missing.yaml", "cannot be read"),
        ("service.json", "only definition and Compose"),
    ],
)
def test_what_cannot_be_patched_is_named(path, message):
    Path("service.json").write_text('{"Name": "web", "Command": "true", "ImageID": "a"}')
    with pytest.raises(BadInput, match=message):
        ReservationFiles([Path(path)], NO_OPTIONS)
