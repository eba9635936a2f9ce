"""Mutated files of every format are refused, or else survive every offline command."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from serviced_sched.cli.commands.definitions import DefinitionFiles
from serviced_sched.cli.files import SavedPlan
from serviced_sched.cli.offline import SnapshotFile
from serviced_sched.formats.load import convert
from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.formats.native.write import to_yaml
from serviced_sched.formats.native.yaml_text import parse_yaml
from serviced_sched.model.errors import BadInput, Blocked
from tests.formats.serviced.test_round_trip import EVERY_FIELD
from tests.fuzz.mutations import (
    APPLICATION,
    CLUSTER,
    CLUSTER_TEXT,
    NATIVE_KEYS,
    mutants,
    quick_and_deep,
    text_mutants,
)

GANETI = """\
default|u0|preferred||
other|u1|last_resort|t|net

a1|16384|512|12288|9000|8000|16|M|u0|1|rack:r1|N|0|1|1.0
a2|16384|0|15360|9000|8000|4|N|u0|1|rack:r2|N|0|1|1.0
a3|?|?|?|?|?|?|Y|u1|1||N|0|1|1.0

web|1024|1024|1|running|Y|a1|a2|drbd|service:w|1|-|N
db|2048|1024|2|ERROR_up|N|a1||plain|service:w,x|1|-|N
off|1024|1024|1|ADMIN_down|Y|a3||sharedfile||1|-|Y

htools:iextags:service
htools:nlocation:rack

default|1,1,1,1,1,1|1,1,1,1,1,1;9,9,9,9,9,9|drbd|4.0|32.0
"""
TEMPLATES = (
    '{{- range $i, $v := each .Instances}}{{plus $i 1}},{{else}}none{{end -}} {{/* a "note" */}}',
    '{{with $p := parent .}}{{(child $p "db (main)").Name}}{{index (context $) `user`}}{{end}}',
    "{{if and (lt .InstanceID 2) (ne .InstanceID 0)}}a{{else if not .Title}}b{{end}}",
    '{{percentScale .RAMCommitment 0.9 | bytesToMB}} {{range contextFilter . "u"}}{{.}}{{end}}',
)
SERVICED = {"Name": "shop", "Context": {"u": [1, {"a": 2.5}]}, "Services": [EVERY_FIELD]}

QUESTIONS = (
    lambda at: at.plan({}),
    lambda at: at.plan({}, without=["a1"]),
    SnapshotFile.status,
    SnapshotFile.hosts,
    SnapshotFile.services,
    SnapshotFile.instances,
    SnapshotFile.snapshot,
    SnapshotFile.jobs,
    SnapshotFile.filters,
    SnapshotFile.schedules,
    SnapshotFile.grants,
    SnapshotFile.score,
    lambda at: at.job("a3"),
    lambda at: at.explain("web"),
    lambda at: at.history("web"),
    lambda at: at.rollback("web", to=None),
    lambda at: at.check(lose="host", time_limit=10),
    lambda at: at.capacity("db"),
    lambda at: at.drain("a1", ignore_soft=False),
    lambda at: at.reschedule("web", 0, to=""),
    lambda at: at.rebalance(max_moves=1, consolidate=False, pool=None),
)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(name, content):
    path, text = Path(name), content if isinstance(content, str) else json.dumps(content)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(errors="surrogatepass"))
    return path


def use_as_cluster(path):
    cluster = SnapshotFile(path)
    for ask in QUESTIONS:
        with suppress(BadInput, Blocked):
            json.dumps(ask(cluster), allow_nan=False)
    to_yaml(convert(path)[0]).encode()


def use_as_application(path):
    plan = SnapshotFile(write_file("cluster.yaml", CLUSTER_TEXT)).plan(
        DefinitionFiles([path]).document
    )
    json.dumps(plan, allow_nan=False)


def use_as_tree(path):
    write_file("shop/db/-CONFIGS-/a", TEMPLATES[0])
    write_file("shop/service.json", {"Context": SERVICED["Context"]})
    use_as_application(path.parents[1])


def use_as_plan(path):
    parse_definitions(SavedPlan.load(path).definitions)


def with_template(text):
    fields = {"Command": text, "Environment": [f"A={text}"]}
    return SERVICED | {"Services": [EVERY_FIELD | fields]}


PLAN = {"plan_format": 1, "definitions": APPLICATION, "prune": False, "expect": {"a.b": "absent"}}
COMPOSE_TEXT = (Path(__file__).parents[1] / "data" / "compose" / "stack.yaml").read_text()
COMPOSE = parse_yaml(COMPOSE_TEXT, "stack.yaml").tree
SERVICED_KEYS = [{key: [] for key in (*EVERY_FIELD, "Services", "ID", "Title")}]

# Each format has a file name, a function that uses the file, valid content, and its mutants.
FORMATS = {
    "snapshot": ("c.json", use_as_cluster, CLUSTER, mutants(CLUSTER, NATIVE_KEYS)),
    "yaml": ("c.yaml", use_as_cluster, CLUSTER_TEXT, text_mutants(CLUSTER_TEXT)),
    "json": ("a.json", use_as_application, APPLICATION, text_mutants(json.dumps(APPLICATION))),
    "application": ("a.json", use_as_application, APPLICATION, mutants(APPLICATION, NATIVE_KEYS)),
    "compose": ("a.json", use_as_application, COMPOSE, mutants(COMPOSE)),
    "compose text": ("a.yaml", use_as_application, COMPOSE_TEXT, text_mutants(COMPOSE_TEXT)),
    "ganeti": ("c.data", use_as_cluster, GANETI, text_mutants(GANETI)),
    "serviced": ("a.json", use_as_application, SERVICED, mutants(SERVICED, SERVICED_KEYS)),
    "tree": ("shop/db/service.json", use_as_tree, EVERY_FIELD, mutants(EVERY_FIELD)),
    "template": (
        "a.json",
        use_as_application,
        with_template("".join(TEMPLATES)),
        text_mutants(*TEMPLATES).map(with_template),
    ),
    "saved plan": ("plan.json", use_as_plan, PLAN, mutants(PLAN) | text_mutants(json.dumps(PLAN))),
    "noise": ("noise", use_as_cluster, "{}", st.text("{}[]:,-?&*!|>'\"#%<a1 \n\t")),
}


@pytest.mark.full
@quick_and_deep(10, 400)
@pytest.mark.parametrize("kind", FORMATS)
def test_a_mutated_file_is_used_or_refused(kind, examples):
    name, use, valid, contents = FORMATS[kind]
    use(write_file(name, valid))

    @settings(max_examples=examples, phases=[Phase.generate])  # a mutant is small already
    @given(contents)
    def check(content):
        with suppress(BadInput, Blocked):  # a quota raises Blocked
            use(write_file(name, content))

    check()
