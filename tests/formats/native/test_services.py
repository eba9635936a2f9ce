from pathlib import Path

import pytest

from serviced_sched.formats.native.read import parse_definitions
from serviced_sched.formats.native.schema import Document
from serviced_sched.model.errors import BadInput
from serviced_sched.model.host import Pool
from serviced_sched.model.service import Service, UpdatePolicy
from serviced_sched.model.task import (
    ConfigFile,
    HealthCheck,
    HttpCheck,
    Limits,
    Port,
    Task,
    Volume,
    revision_of,
)

SHELL_CHECK = HealthCheck(test=("/bin/sh", "-c", "a || b"))


def test_a_name_is_enough(service):
    plain = Service("web", revision=revision_of(Task()), update_config=UpdatePolicy(monitor=5))
    assert service("image: , ports: null") == plain


@pytest.mark.parametrize(
    ("keys", "field", "expected"),
    [
        ("command: echo it's", "command", "echo it's"),
        ("entrypoint: []", "entrypoint", ()),
        ("environment: [A=b=c, B=]", "environment", {"A": "b=c", "B": ""}),
        ("limits: {cpu: 500m, memory: 512m, pids: 9}", "limits", Limits(500, 512 * 1024**2, 9)),
        ("limits: {}", "limits", None),
        ("ports: [80, 22:22, '0:81']", "ports", (Port(80), Port(22, 22), Port(81))),
        ("ports: ['127.0.0.1:8080:80/UDP']", "ports", (Port(80, 8080, "udp", "127.0.0.1"),)),
        ("ports: ['[::1]::80']", "ports", (Port(80, host_ip="::1"),)),
        ("ports: [90-91:80-81]", "ports", (Port(80, 90), Port(81, 91))),
        ("ports: [53:53, 53:53/udp]", "ports", (Port(53, 53), Port(53, 53, "udp"))),
        ("ports: [{target: 80, published: 0, mode: host}]", "ports", (Port(80),)),
        ("volumes: [db:/db:ro]", "volumes", (Volume("volume", "db", "/db", True),)),
        ("volumes: [{source: /a, target: /b}]", "volumes", (Volume("bind", "/a", "/b"),)),
        (
            "configs: [{target: /a, content: '', mode: 600}]",
            "configs",
            (ConfigFile("/a", "", 384),),
        ),
        ("healthcheck: {test: a || b}", "healthcheck", SHELL_CHECK),
        ("healthcheck: {test: [CMD-SHELL, a || b]}", "healthcheck", SHELL_CHECK),
        ("healthcheck: {test: [CMD, a, b]}", "healthcheck", HealthCheck(test=("a", "b"))),
        ("healthcheck: {test: [a, b]}", "healthcheck", HealthCheck(test=("a", "b"))),
        ("healthcheck: {test: [NONE]}", "healthcheck", None),
        ("healthcheck: {disable: true}", "healthcheck", None),
        ("healthcheck: {http: 80}", "healthcheck", HealthCheck(http=HttpCheck(80))),
        ("healthcheck: {tcp: 80, interval: 1m}", "healthcheck", HealthCheck(tcp=80, interval=60)),
        ("healthcheck: {tcp: 80, interval: 0s, retries: 0}", "healthcheck", HealthCheck(tcp=80)),
        ("stop_signal: int", "stop_signal", "SIGINT"),
        ("stop_signal: 10", "stop_signal", "SIGUSR1"),
        ("pull_policy: if_not_present", "pull_policy", "missing"),
    ],
)
def test_container_keys_take_short_and_long_forms(service, keys, field, expected):
    assert getattr(service(keys).task, field) == expected


@pytest.mark.parametrize(
    ("keys", "field", "expected"),
    [
        ("instances: per-host", "instances", "per-host"),
        ("instances: 0, min_instances: 2", "instances", 0),
        ("min_instances: 2", "instances", 2),
        ("strategy: PREFER_SEPARATE", "strategy", "prefer-separate"),
        ("strategy: RequireSeparate", "strategy", "require-separate"),
        ("strategy: LEAST_COMMITTED", "strategy", "balance"),
        ("strategy: My_Own", "strategy", "My_Own"),
        ("launch: manual", "state", "stopped"),
        ("launch: manual, state: running", "state", "running"),
        ("state_since: 5", "state_since", 0),
        ("depends_on: [a, b, a]", "depends_on", ("a", "b")),
        ("depends_on: {a: {condition: service_started}, b: }", "depends_on", ("a", "b")),
        (
            "change_options: [RESTARTALLONINSTANCEZERODOWN]",
            "change_options",
            ("restartAllOnInstanceZeroDown",),
        ),
    ],
)
def test_scheduling_keys_are_normalised(service, keys, field, expected):
    assert getattr(service(keys), field) == expected


@pytest.mark.parametrize(
    ("keys", "path", "fix"),
    [
        ("replicas: 2", "replicas", "did you mean instances?"),
        ("memroy: ", "memroy", "did you mean memory?"),
        ("cpu: null", "cpu", "has no value"),
        ("app: a.b", "app", "letters, digits"),
        ("image: 'a:${TAG}'", "image", "no spaces or variables"),
        ("image: a, command: echo it's", "command", "fix the quoting"),
        ("image: a, working_dir: app", "working_dir", "absolute"),
        ("command: [a, null]", "command", "word 2 has no value"),
        ("environment: {A: }", "environment.A", "has no value"),
        ("environment: [A]", "environment", "NAME=value"),
        ("environment: [A=1, A=2]", "environment", "twice"),
        ("environment: [A: 1]", "environment", "without the dash"),
        ("labels: {serviced-sched.app: a}", "labels", "reserved"),
        ("limits: {memory: 512}", "limits.memory", "at least 6M"),
        ("ports: 80", "ports", "must be a list"),
        ("ports: [70000]", "ports[0].target", "1 to 65535"),
        ("ports: [80/sctp]", "ports[0].protocol", "tcp, udp"),
        ("ports: [localhost:80:80]", "ports[0].host_ip", "IP address"),
        ("ports: [90-95:80]", "ports[0]", "equally long"),
        ("ports: [80:80, 79-80:1-2]", "ports", "80/tcp is published twice"),
        ("ports: [1-201]", "ports", "at most 200"),
        ("volumes: [/data]", "volumes[0]", "name:/path"),
        ("volumes: [a:/b:z]", "volumes[0]", ":ro or :rw"),
        ("volumes: [a:b]", "volumes[0].target", "absolute"),
        ("volumes: [a/b:/c]", "volumes[0].source", "start a path with ./"),
        ("volumes: [~/a:/c]", "volumes[0].source", "absolute"),
        ("volumes: [a:/b, c:/b/]", "volumes", "twice"),
        ("volumes: [a:/b], configs: [{target: /b, content: c}]", "configs", "twice"),
        ("configs: [{target: /a}]", "configs[0]", "exactly one"),
        ("configs: [{target: /../a, content: b}]", "configs[0].target", "no .."),
        ("configs: [{target: /a, file: gone}]", "configs[0].file", "cannot read"),
        ("configs: [{target: /a, content: b, mode: 999}]", "configs[0].mode", "0644"),
        ("healthcheck: {http: 80, tcp: 80}", "healthcheck", "exactly one"),
        ("healthcheck: {test: [CMD]}", "healthcheck.test", "is empty"),
        ("healthcheck: {test: [CMD-SHELL, a, b]}", "healthcheck.test", "one string"),
        ("healthcheck: {http: /up}", "healthcheck.http", "port: 80"),
        ("stop_signal: TREM", "stop_signal", "did you mean SIGTERM?"),
        ("instances: 1e3", "instances", "whole number"),
        ("instances: true", "instances", "whole number"),
        ("instances: 1, min_instances: 2", "instances", "at least 2"),
        ("instances: 3, max_instances: 2", "instances", "at most 2"),
        ("instances: per-host, max_instances: 2", "instances", "no bounds"),
        ("min_instances: 3, max_instances: 2", "max_instances", "below min_instances"),
        ("oversubscribe: maybe", "oversubscribe", "true nor false"),
        ("state: removed", "state", "only for snapshots"),
        ("depends_on: {a: {required: false}}", "depends_on.a.required", "not supported"),
        ("depends_on: {a: {conditon: b}}", "depends_on.a.conditon", "did you mean condition?"),
        (
            "strategy: REQUIRE_SEPARATE, change_options: [restartAllOnInstanceChanged]",
            "change_options",
            "prefer-separate",
        ),
    ],
)
def test_a_bad_key_is_refused_with_its_path_and_the_fix(problems, keys, path, fix):
    [problem] = problems(f"services: [{{name: web, {keys}}}]")
    assert problem.startswith(f"shop.yaml:1: services[0].{path}: ")
    assert fix in problem


def test_services_keyed_by_name_are_shown_the_list_form(problems):
    assert "- name: web" in problems("app: a\nservices: {web: {image: nginx}}")[0]


def test_relative_paths_start_at_the_definitions_folder(read, write):
    Path("app").mkdir()
    Path("app/site.conf").write_bytes("é\r\n".encode())
    keys = "volumes: [./www:/www], configs: [{target: /etc/site, file: site.conf}]"
    task = read(f"services: [{{name: web, {keys}}}]", "app/shop.yaml").services[0].task
    assert task.volumes == (Volume("bind", str(Path.cwd() / "app/www"), "/www"),)
    assert task.configs == (ConfigFile("/etc/site", "é\r\n"),)


@pytest.mark.parametrize(
    ("content", "expected"),
    [(b"\xff", "not UTF-8"), (b"\0", "NUL"), (b"a" * 300_000, "over the limit of 512K")],
    ids=["binary", "nul", "large"],
)
def test_config_files_must_be_text_and_small_together(problems, content, expected):
    Path("c").write_bytes(content)
    configs = "[{target: /a, file: c}, {target: /b, file: c}]"
    assert expected in problems(f"services: [{{name: web, configs: {configs}}}]")[0]


def test_a_document_from_the_api_cannot_refer_to_files(write):
    config = {"target": "/a", "file": str(write("secret").absolute())}
    with pytest.raises(BadInput) as caught:
        parse_definitions({"services": [{"name": "a", "volumes": ["./a:/b"], "configs": [config]}]})
    assert [problem.where for problem in caught.value.problems] == [
        "services[0].volumes[0].source",
        "services[0].configs[0].file",
    ]


@pytest.mark.parametrize(
    ("text", "apps"),
    [
        ("app: a\nservices: []", {"a"}),
        ("app: a\nservices:", set()),
        ("app: a\npools: []", set()),
        ("services: []", set()),
        ("services: [{name: s}]", {"default"}),
        ("app: a\napps: [b]\nservices: [{name: s, app: c}]", {"a", "b", "c"}),
    ],
)
def test_a_file_covers_only_the_apps_whose_services_it_lists(read, text, apps):
    assert read(text).apps == apps


def test_omitted_counts_and_origins_are_recorded(read):
    definitions = read("services:\n- name: a\n- name: b\n  instances: 1")
    assert definitions.uncounted == {"default.a"}
    assert definitions.origins == {"default.a": "shop.yaml:2", "default.b": "shop.yaml:3"}


def test_pools_carry_their_settings(read):
    text = "pools: [{name: p, strategy: PACK, grace: 2m, overcommit: {cpu: 4}}]"
    assert read(text).pools == (Pool("p", "pack", 120, 4, 1),)


def test_the_json_schema_describes_keys_and_short_forms():
    parts = Document.model_json_schema()["$defs"]
    assert parts["ServiceEntry"]["required"] == ["name"]
    assert parts["ServiceEntry"]["properties"]["memory"]["type"] == ["string", "integer"]
    assert "string" in parts["PortEntry"]["type"]
