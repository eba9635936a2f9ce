from pathlib import Path

import pytest

from serviced_sched.formats.serviced.compiled_template import is_template
from serviced_sched.formats.serviced.read import read_template, read_tree
from serviced_sched.model.errors import BadInput
from serviced_sched.model.names import check_name
from serviced_sched.model.task import ConfigFile

RUNS = {"Command": "serve", "Instances": {"Min": 1}}
WEB = {"Name": "web", **RUNS}


def keys_of(template):
    return [service.key for service in read_template(template, Path("file.json"))[0].services]


def error_for(path):
    with pytest.raises(BadInput) as refusal:
        read_tree(path)
    return str(refusal.value)


@pytest.mark.parametrize(
    "data",
    [
        {"ID": "", "Name": "shop", "Services": [WEB]},
        {"Services": [WEB]},
        WEB,
        {"name": "shop", "services": [{"name": "web", "command": "serve", "imageid": "web"}]},
    ],
)
def test_serviced_files_are_recognised(data):
    assert is_template(data)


@pytest.mark.parametrize(
    "data",
    [
        None,
        [WEB],
        {},
        {"app": "shop", "services": [{"name": "web", "command": "serve"}]},
        {"services": [{"name": "web", "image": "web", "RAMCommitment": "1G"}]},
        {"Services": [{"name": "web", "image": "web"}]},
        {"name": "shop", "services": [{"name": "web", "command": "serve"}]},
        {"name": "shop", "services": {"web": {"image": "web"}}},
    ],
)
def test_other_documents_are_not_taken_for_serviced_even_with_a_stray_key(data):
    assert not is_template(data)


@pytest.mark.parametrize(
    ("template", "keys"),
    [
        ({"ID": "", "Name": "T", "Services": [{"Name": "a.b", "Services": [WEB]}]}, ["a-b.web"]),
        ({"Name": "shop", "Services": [WEB]}, ["shop.web"]),
        ({"ID": "", "Name": "T", "Services": [WEB, WEB | {"Name": "db"}]}, ["T.web", "T.db"]),
        (WEB | {"Services": [WEB | {"Name": "db"}]}, ["web.web", "web.db"]),
        (RUNS, ["file.file"]),
    ],
)
def test_the_app_is_named_after_the_root(template, keys):
    assert keys_of(template) == keys


def test_colliding_names_take_as_many_ancestors_as_they_need():
    def group(name, *children):
        return {"Name": name, "Services": list(children)}

    east, west = group("east", group("pod", WEB)), group("west", group("pod", WEB))
    template = group("shop", east, west, group("User Interface", WEB), WEB | {"Name": "db"})
    names = ["east-pod-web", "west-pod-web", "User-Interface-web", "db"]
    assert keys_of(template) == [f"shop.{name}" for name in names]


def test_any_names_become_valid_and_distinct():
    names = ["a b", "a.b", "a-b", "shop-a-b-2", "x" * 80, "x" * 81, "日本", "中国", "_hidden"]
    keys = keys_of({"Name": "shop", "Services": [WEB | {"Name": name} for name in names]})
    assert len({check_name(key.removeprefix("shop.")) for key in keys}) == len(names)


def test_endless_nesting_is_refused():
    template = WEB
    for _ in range(2000):
        template = {"Name": "group", "Services": [template]}
    assert is_template(template)
    with pytest.raises(BadInput, match="limit of 50 levels of nesting"):
        keys_of(template)


def test_directories_give_the_names_and_the_order(write_tree):
    root = write_tree(
        {
            "service.json": RUNS | {"Name": "ignored", "Services": [WEB]},
            "b/service.json": {},
            "b/my db/service.json": RUNS | {"Command": "{{.Name}} of {{(parent .).Name}}"},
            "a/service.json": RUNS,
        }
    )
    definitions, [warning] = read_tree(root)
    assert [service.key for service in definitions.services] == [
        "shop.shop",
        "shop.a",
        "shop.my-db",
    ]
    assert definitions.services[2].task.command[-1] == "my db of b"
    assert definitions.origins["shop.a"] == str(root / "a/service.json")
    assert definitions.apps == {"shop"}
    assert "no effect here: Services" in warning


def test_a_lone_service_json_keeps_the_services_nested_in_it(write_tree):
    definitions, warnings = read_tree(write_tree({"service.json": {"Services": [WEB]}}))
    assert ([service.key for service in definitions.services], warnings) == (["shop.web"], [])


@pytest.mark.parametrize("spelling", [".", "service.json", "../shop/", "../shop/service.json"])
def test_a_tree_may_be_named_from_inside(write_tree, monkeypatch, spelling):
    monkeypatch.chdir(write_tree({"service.json": {}, "web/service.json": RUNS}))
    assert [service.key for service in read_tree(Path(spelling))[0].services] == ["shop.web"]


def test_directories_that_serviced_silently_skips_are_listed_in_the_warning(write_tree):
    root = write_tree({"service.json": RUNS, "hdfs/node/service.json": RUNS, ".git/HEAD": b""})
    (root / "loop").symlink_to(root)
    definitions, [warning] = read_tree(root)
    assert len(definitions.services) == 1
    assert warning.splitlines()[1:] == [
        "  directories skipped as they have no service.json: hdfs",
        "  directories skipped as symbolic links: loop",
    ]


def test_config_contents_come_from_the_configs_directory_unchanged(write_tree):
    listed = {"/etc/a.conf": {"Permissions": "0600", "Content": "overridden"}}
    root = write_tree(
        {
            "service.json": RUNS | {"ConfigFiles": listed},
            "-CONFIGS-/etc/a.conf": "name {{.Name}} é\r\n".encode(),
            "-CONFIGS-/opt/unlisted": b"1.10",
        }
    )
    assert read_tree(root)[0].services[0].task.configs == (
        ConfigFile("/etc/a.conf", "name shop é\r\n", 0o600),
        ConfigFile("/opt/unlisted", "1.10"),
    )


def test_a_file_saved_on_windows_is_read(write_tree):
    root = write_tree({"service.json": b'\xef\xbb\xbf{\r\n"Command": "serve"\r\n}\r\n'})
    assert read_tree(root)[0].services[0].task.command[-1] == "serve"


def test_the_last_of_two_keys_counts_and_is_warned_of(write_tree):
    root = write_tree({"service.json": b'{"Command": "a", "command": "b", "Command": "c"}'})
    definitions, [warning] = read_tree(root)
    assert definitions.services[0].task.command[-1] == "c"
    assert 'the last counts: "Command"' in warning


@pytest.mark.parametrize(
    ("content", "place", "advice"),
    [
        (b'{\n"Command": "a"\n"Launch": "auto"}', ":3: ", "',' delimiter"),
        (b'{"Command": "a",}', ":1: ", "remove the comma"),
        (b'{\n// old\n"Command": "a"}', ":2: ", "no comments"),
        (b"", ":1: ", "empty"),
        (b'{\n"Command": "caf\xe9"}', ":2: ", "save it as UTF-8"),
        (b"[]", ": ", "expected an object"),
        (b"[" * 100_000, ": ", "too deep"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_is_refused_with_its_line(write_tree, content, place, advice):
    root = write_tree({"service.json": {}, "web/service.json": content})
    message = error_for(root)
    assert message.startswith(f"{root}/web/service.json{place}")
    assert advice in message


def test_faults_in_several_services_are_reported_together(write_tree):
    bad = RUNS | {"Launch": "never"}
    root = write_tree({"service.json": {}, "a/service.json": bad, "b/service.json": bad})
    assert error_for(root).count("Launch") == 2


def test_a_directory_above_a_tree_points_to_it(write_tree):
    root = write_tree({"service.json": RUNS})
    assert f"did you mean {root}?" in error_for(root.parent)


def test_a_missing_file_is_bad_input(tmp_path):
    assert "No such file" in error_for(tmp_path / "absent" / "service.json")


def test_a_tree_with_nothing_to_run_is_refused_with_the_likely_cause(write_tree):
    assert "did you mean Command?" in error_for(write_tree({"service.json": {"Comand": "serve"}}))
