import io
import re
from pathlib import Path

import pytest

from serviced_sched.formats.load import add_file_locations, convert, load_definitions, load_snapshot
from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.model.errors import BadInput, Problem

MANUAL = Path(__file__).parents[2] / "docs" / "definitions.md"
SERVICED = '{\n\t"Name": "old", "Name": "web", "Command": "run", "Instances": {"Min": 2}}'
TEMPLATE = f'{{"Name": "t", "Services": [{SERVICED}]}}'
CLUSTER = "services: [{name: a}]\nhosts: [{name: h}]\nplacements: [{service: a, host: h}]"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def file(name, text):
    Path(name).write_text(text)
    return Path(name)


def error_for(*paths):
    with pytest.raises(BadInput) as caught:
        load_definitions(paths)
    return str(caught.value)


def test_several_files_make_one_set_of_definitions():
    one = file("one.yaml", "app: a\nservices: [{name: z}]\npools: [{name: p}]")
    two = file(
        "two.json", '{"services": [{"name": "y", "instances": 2}], "pools": [{"name": "p"}]}'
    )
    definitions, warnings = load_definitions([one, two])
    assert definitions.origins == {
        "a.z": "one.yaml:2",
        "default.y": "two.json:1",
        "pool p": "one.yaml:3",
    }
    assert (definitions.apps, definitions.uncounted) == ({"a", "default"}, {"a.z"})
    assert (len(definitions.pools), warnings) == (1, [])


def test_a_service_defined_twice_is_refused_with_both_places():
    one = file("one.yaml", "services:\n- name: a")
    assert error_for(one, file("two.yaml", "\nservices:\n- name: a")).startswith(
        "two.yaml:3: default.a is already defined at one.yaml:2"
    )
    assert error_for(file("both.yaml", "services:\n- name: a\n- name: a")).startswith(
        "both.yaml:3: services[1]: default.a is already defined at both.yaml:2"
    )


def test_files_that_disagree_about_a_pool_are_refused():
    one = file("one.yaml", "pools: [{name: p}]")
    two = file("two.yaml", "pools: [{name: p, grace: 1s}]")
    assert error_for(one, two).startswith("two.yaml:1: pool p has other settings at one.yaml:1")


@pytest.mark.parametrize(
    ("problem", "where"),
    [
        (Problem("any wording", service="default.a"), "a.yaml:1"),
        (Problem("any wording", pool="a"), "a.yaml:2"),
        (Problem("any wording", datastore="a"), "a.yaml:3"),
        (Problem("pool a: only the text names it"), ""),
    ],
)
def test_a_problem_gets_the_line_of_its_subject_whatever_its_wording(problem, where):
    text = "services: [{name: a}]\npools: [{name: a}]\ndatastores: [{name: a, path: /a, size: 1}]"
    definitions, _ = load_definitions([file("a.yaml", text)])
    with pytest.raises(BadInput) as caught, add_file_locations(definitions):
        raise BadInput(problem)
    assert caught.value.problems == (Problem(problem.message, where),)


def test_the_problems_of_every_file_are_reported_together():
    Path("latin.yaml").write_bytes(b"app: a\n# caf\xe9")
    assert error_for(Path("gone.yaml"), Path("latin.yaml")).splitlines() == [
        "gone.yaml: cannot be read: No such file or directory; check the path",
        "latin.yaml:2: is not UTF-8 text; save it as UTF-8",
    ]


@pytest.mark.parametrize("text", ["services: [{name: web}]", "{services: [{name: web}]}", TEMPLATE])
def test_a_dash_is_standard_input(monkeypatch, text):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert [service.name for service in load_definitions([Path("-")])[0].services] == ["web"]


@pytest.mark.parametrize("path", ["web", "web/service.json", "template.json"])
def test_serviceds_files_are_recognised_and_convert_to_the_same_services(path):
    Path("web").mkdir()
    file("web/service.json", SERVICED)
    file("template.json", TEMPLATE)
    services = load_definitions([Path(path)])[0].services
    assert [(service.name, service.instances) for service in services] == [("web", 2)]
    assert parse_definitions(convert(Path(path))[0]).services == services
    assert tuple(load_snapshot(Path(path))[0].services.values()) == services


def test_hosts_among_definitions_are_ignored_with_a_warning():
    [warning] = load_definitions([file("a.yaml", CLUSTER)])[1]
    assert warning.startswith("a.yaml: its hosts and placements are ignored")


def test_limits_without_an_image_give_a_warning():
    path = file("a.yaml", "services: [{name: a, command: run, limits: {pids: 5}}]")
    assert load_definitions([path])[1] == [
        "a.yaml:1: services[0].limits: has no effect, as a has no image"
    ]


def test_convert_gives_bytes_and_cores_and_keeps_a_count_omitted():
    document, _ = convert(file("a.yaml", "services: [{name: a, cpu: 500m, memory: 1K}]"))
    assert document == {"services": [{"name": "a", "app": "default", "cpu": 0.5, "memory": 1024}]}


def test_convert_keeps_hosts_and_placements():
    assert convert(file("a.yaml", CLUSTER))[0] == {
        "services": [{"name": "a", "app": "default", "cpu": 0, "memory": 0}],
        "hosts": [{"name": "h", "cores": 0, "memory": 0}],
        "placements": [{"app": "default", "service": "a", "index": 0, "host": "h", "serial": 1}],
    }


def test_the_manuals_examples_are_valid():
    examples = re.findall(r"```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    assert examples
    for example in examples:
        assert convert(file("example.yaml", example))[0]["services"]


def test_a_mistyped_file_name_gets_a_suggestion(tmp_path):
    (tmp_path / "compose.yaml").write_text("")
    with pytest.raises(BadInput, match=r"did you mean compose\.yaml"):
        load_definitions([tmp_path / "compose.yml"])
