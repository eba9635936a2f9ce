"""Compares our reading of a project with the output of `docker-compose config`."""

import json
import os
import shlex
import subprocess
from pathlib import Path
from posixpath import join, normpath

import pytest

from serviced_sched.formats.load import convert
from serviced_sched.formats.local_mounts import plan_mounts, with_host_folders
from serviced_sched.model.units import parse_cpu, parse_duration
from tests.support.local import EXAMPLES
from tests.support.programs import program

STACK = Path(__file__).parents[2] / "data" / "compose" / "stack.yaml"
# This names a folder of third-party files, which we may not include in the repository.
SAMPLES = os.environ.get("COMPOSE_SAMPLES")
PLAIN_KEYS = ("image", "user", "working_dir", "stop_signal")


def split_command(command):
    return shlex.split(command) if isinstance(command, str) else list(command)


def describe_ours(service):
    task, check, limits = service.task, service.task.healthcheck, service.task.limits
    update = service.update_config
    return {
        **{key: getattr(task, key) for key in PLAIN_KEYS},
        "command": split_command(task.command),
        "entrypoint": None if task.entrypoint is None else split_command(task.entrypoint),
        "environment": task.environment,
        "labels": task.labels,
        "flags": (task.init, task.privileged, task.network_mode, task.pull_policy),
        "capabilities": (list(task.cap_add), list(task.cap_drop)),
        "grace": task.stop_grace_period,
        "ports": {(p.host_ip, p.published, p.target, p.protocol) for p in task.ports},
        "volumes": {(v.type, v.source, v.target, v.read_only) for v in task.volumes},
        "devices": {(d.source, d.target, d.permissions) for d in task.host_devices},
        "secrets": {(s.source, s.target, s.mode, s.uid, s.gid) for s in task.secrets},
        "configs": {(c.content, c.target, c.mode, c.uid, c.gid) for c in task.configs},
        "check": check
        and (list(check.test), check.interval, check.timeout, check.retries, check.start_period),
        "depends_on": set(service.depends_on),
        "instances": service.instances,
        "reserved": (service.cpu, service.memory),
        "limits": (limits.cpu, limits.memory, limits.pids) if limits else (0, 0, 0),
        "gpus": [-1 if request.every else request.count for request in task.devices],
        "constraints": len(service.requires.split(" and ")) if service.requires else 0,
        "spread": [f"node.labels.{spread.label}" for spread in service.spread],
        "max_per_host": service.max_per_host,
        "update": (update.parallelism, update.delay, update.monitor, update.order),
        "failure_action": update.failure_action,
    }


def describe_theirs(service, project):
    get, deploy = service.get, service.get("deploy", {})
    resources, placement = deploy.get("resources", {}), deploy.get("placement", {})
    limits, reserved = resources.get("limits", {}), resources.get("reservations", {})
    update = deploy.get("update_config", {})

    def file(use, folder):
        owner = (int(use.get(key, 0)) for key in ("uid", "gid"))
        return (
            join(folder, use.get("target", use["source"])),
            int(use.get("mode", "444"), 8),
            *owner,
        )

    def content(use):
        config = project["configs"][use["source"]]
        if "file" in config:
            return Path(config["file"]).read_text()
        return config.get("content") or os.environ[config["environment"]]

    return {
        **{key: get(key, "") for key in PLAIN_KEYS},
        "command": get("command") or [],
        "entrypoint": get("entrypoint"),
        "environment": {k: v for k, v in get("environment", {}).items() if v is not None},
        "labels": get("labels", {}) | deploy.get("labels", {}),
        "flags": (
            get("init", False),
            get("privileged", False),
            get("network_mode", "bridge"),
            get("pull_policy", "missing"),
        ),
        "capabilities": (get("cap_add", []), get("cap_drop", [])),
        "grace": parse_duration(get("stop_grace_period", "10s")),
        "ports": {
            (p.get("host_ip", ""), int(p.get("published", 0)) or None, p["target"], p["protocol"])
            for p in get("ports", ())
        },
        "volumes": {
            (v["type"], normpath(v["source"]), normpath(v["target"]), v.get("read_only", False))
            for v in get("volumes", ())
        },
        "devices": {(d["source"], d["target"], d["permissions"]) for d in get("devices", ())},
        "secrets": {(use["source"], *file(use, "/run/secrets")) for use in get("secrets", ())},
        "configs": {(content(use), *file(use, "/")) for use in get("configs", ())},
        "check": describe_their_check(get("healthcheck", {})),
        "depends_on": set(get("depends_on", ())) & set(project["services"]),
        "instances": "per-host"
        if deploy.get("mode") == "global"
        else deploy.get("replicas", get("scale", 1)),
        "reserved": (
            parse_cpu(reserved.get("cpus", 0)),
            int(reserved.get("memory", get("mem_reservation", 0))),
        ),
        "limits": (
            parse_cpu(limits.get("cpus", get("cpus", 0))),
            int(limits.get("memory", get("mem_limit", 0))),
            limits.get("pids", 0),
        ),
        "gpus": [request["count"] for request in reserved.get("devices", ())],
        "constraints": len(placement.get("constraints", ())),
        "spread": [preference["spread"] for preference in placement.get("preferences", ())],
        "max_per_host": placement.get("max_replicas_per_node"),
        "update": (
            update.get("parallelism", 1),
            parse_duration(update.get("delay", 0)),
            parse_duration(update.get("monitor", "5s")),
            update.get("order", "auto"),
        ),
        "failure_action": update.get("failure_action", "pause"),
    }


def describe_their_check(check):
    if "test" not in check:
        return None
    kind, *rest = check["test"]
    return (
        ["/bin/sh", "-c", *rest] if kind == "CMD-SHELL" else rest,
        *(parse_duration(check.get(key, "30s")) for key in ("interval", "timeout")),
        check.get("retries", 3),
        parse_duration(check.get("start_period", 0)),
    )


def load_and_compare(shop, *files, app=None, profiles=(), env_files=()):
    """Asserts that both programs read the project in the same way, and returns our services."""
    flags = {
        "-f": files,
        "-p": [app] if app else [],
        "--profile": profiles,
        "--env-file": env_files,
    }
    options = [f"{flag}={value}" for flag, values in flags.items() for value in values]
    command = [program("docker-compose"), *options, "config", "--format", "json"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    project = json.loads(ended.stdout.replace("$$", "$"))  # Compose escapes dollars again
    services = shop.load(*files, app=app, profiles=profiles, env_files=tuple(map(Path, env_files)))
    assert set(services) == set(project["services"])
    assert shop.definitions.apps == {project["name"]}
    for name, service in services.items():
        assert describe_ours(service) == describe_theirs(project["services"][name], project), name
    return services


@pytest.mark.skipif(not SAMPLES, reason="set COMPOSE_SAMPLES to a folder of Compose files")
@pytest.mark.parametrize("path", sorted(Path(SAMPLES).glob("*.yaml")) if SAMPLES else [""], ids=str)
def test_third_party_files(shop, path):
    os.environ |= {"PLEX_MEDIA_PATH": "/srv/media", "TIMEZONE": "Europe/Oslo"}
    assert load_and_compare(shop, path)


@pytest.mark.parametrize(
    "path", [STACK, EXAMPLES / "compose" / "compose.yaml"], ids=["all", "ours"]
)
def test_short_and_long_forms_match_and_survive_convert(shop, path):
    load_and_compare(shop, path)
    mounts = plan_mounts(shop.definitions)
    expected = with_host_folders(shop.definitions, mounts)
    shop.write({"converted.json": json.dumps(convert(path)[0])})
    shop.load("converted.json")
    assert shop.definitions.services == expected.services
    assert [m.path for m in plan_mounts(shop.definitions).sent] == [m.path for m in mounts.sent]


def test_one_port_on_several_addresses(shop):
    ports = "127.0.0.1:80:80 [::1]:80:80 127.0.0.2:80:81 0.0.0.0:82:82 :::82:82 83:83 0.0.0.0:83:83"
    shop.write_web(f"ports: {ports.split()}")
    assert len(load_and_compare(shop)["web"].task.ports) == 6


def test_every_form_of_variable(shop):
    os.environ |= {"SET": "yes", "EMPTY": "", "DOLLAR": "a$SET"}
    forms = [
        *(
            f"${{{name}{operator}x}}"
            for name in ("SET", "EMPTY", "UNSET")
            for operator in (":-", "-", ":+", "+")
        ),
        *("$SET/$UNSET.${SET}s", "$$SET $${SET} $$$SET", "$DOLLAR", "5$ $1 $", "{$SET}}"),
        *("${SET:?no}", "${EMPTY?no}", "${UNSET:-${EMPTY:-${SET}}}-${SET:+<$SET>}"),
        *("${UNSET:-{a: {b: 1} } }", "${UNSET:-a:-b}", "${UNSET:-$$}", "${COMPOSE_PROJECT_NAME}"),
        "${SET:-${UNSET:?not asked for}}",
    ]
    environment = {f"V{n}": form for n, form in enumerate(forms)} | {"SET": None, "$SET": "key"}
    web = {"image": "web", "environment": environment}
    shop.write({"compose.json": json.dumps({"services": {"web": web}})})
    assert len(load_and_compare(shop, "compose.json")["web"].task.environment) == len(environment)


ENV_FILE = r"""
# a comment
PLAIN=a b  # and another
export EXPORTED=1
	TABBED	=	value
HASH=a#b
SINGLE='$PLAIN # "x" \n'
DOUBLE="$PLAIN\t\"x\" \$PLAIN $$PLAIN" # more
LINES="one
two"
DEFAULTED=${UNSET:-${TAG}}
SHADOWED=file
SHADOW=$SHADOWED
EMPTY=
INHERITED
ABSENT
BOTH=first
OWN=file
SEES=$OWN $BASE $INHERITED
COLON: a=b
  SPACED : "a: b"
LEADING= #x
TAB=a	#b
PATTERN='a\\b it\'s'
AFTER="a\\$PLAIN \d \' \0101 \\n"
dotted.name=é"""


def test_a_command_is_split_as_compose_splits_it(shop):
    lines = [
        r'sh -c "echo \$$A \"x\" && \ b"',
        r"""a\ b '\n' "\n" \t\d "" c'd'"e" \\""",
        "run --a \\\n  --b\n",
        """a#b 'c d' "e'f" """,
    ]
    keys = [{"image": "a", "command": line, "entrypoint": line} for line in lines]
    services = {f"s{n}": service for n, service in enumerate(keys)}
    shop.write({"compose.json": json.dumps({"services": services})})
    assert load_and_compare(shop, "compose.json")["s0"].task.command[2] == 'echo $A "x" &&  b'
    assert shop.warning == ""


def test_env_files(shop):
    os.environ |= {"INHERITED": "shell", "SHADOWED": "shell", "WINS": "shell"}
    files = {
        "compose.yaml": """
            services:
              web:
                image: web:$TAG
                environment: [OWN=own, WINS, TAG, BASE=own, INHERITED=own]
                label_file: labels
                env_file:
                  - one.env
                  - {path: two.env}
                  - {path: absent.env, required: false}
                  - {path: raw.env, format: raw}
        """,
        ".env": "TAG=1\nWINS=file",
        "prod.env": "TAG=2\nBASE=b",
        "later.env": "TAG=${BASE}3",
        "one.env": ENV_FILE,
        "two.env": "BOTH=second after $PLAIN\n",
        "raw.env": '# a comment\nRAW="$TAG" # kept\n',
        "labels": "com.example.tag=$TAG\n",
    }
    shop.write({name: text.encode() for name, text in files.items()})
    services = load_and_compare(shop)
    assert services["web"].task.image == "web:1"
    assert load_and_compare(shop, env_files=("prod.env", "later.env"))["web"].task.image == "web:b3"

    as_on_windows = {name: text.replace("\n", "\r\n") for name, text in files.items()}
    shop.write({name: text.encode("utf-8-sig") for name, text in as_on_windows.items()})
    assert shop.load() == services


LAYERS = {
    "compose.yaml": """
        services:
          web:
            image: web:1
            command: [one, two]
            entrypoint: start
            user: root
            environment: {A: a, B: a, C: a, D: a}
            labels: {a: "1"}
            ports: ["80:80", "81:81"]
            volumes: ["./a:/a", "/b:/b"]
            cap_add: [NET_ADMIN]
            devices: [/dev/a:/dev/x]
            secrets: [one]
            healthcheck: {test: [CMD, a], retries: 5}
            depends_on: [db]
            deploy: {placement: {constraints: [node.labels.a == 1]}}
          db: {image: db, ports: ["5432:5432"], environment: {A: "1"}}
          old: {image: old}
        secrets: {one: {external: true}, two: {external: true}}
    """,
    "compose.override.yaml": "services: {web: {image: 'web:dev'}}",
    "env/prod.yaml": """
        services:
          web:
            command: [three]
            user: !reset null
            environment: {B: b, C: !reset null, D: null}
            labels: [b=2]
            ports: [{target: 80, published: "80"}, "82:81"]
            volumes: ["./other:/a:ro"]
            cap_add: [NET_ADMIN, SYS_TIME]
            devices: [/dev/b:/dev/x]
            secrets: [{source: two, target: /run/secrets/one}]
            healthcheck: {test: [CMD, b]}
            depends_on: {cache: {condition: service_started}}
            deploy: {replicas: 2, placement: {constraints: [node.labels.b == 2]}}
          db:
            ports: !override ["5433:5432"]
            environment: !reset {}
          cache: {image: cache}
          old: !reset null
    """,
}


def test_merged_files(shop):
    shop.write(LAYERS)
    assert load_and_compare(shop)["web"].task.image == "web:dev"
    assert load_and_compare(shop, "compose.yaml", "env/prod.yaml")["web"].task.image == "web:1"
    shop.write({".env": "COMPOSE_FILE=compose.yaml:env/prod.yaml"})
    assert "cache" in load_and_compare(shop)


def test_extends_and_include(shop):
    shop.write(
        {
            "compose.yaml": """
                include:
                  - db/compose.yaml
                  - {path: [mq/a.yaml, mq/b.yaml], project_directory: db, env_file: mq/vars}
                services:
                  web:
                    extends: {file: lib/base.yaml, service: middle}
                    environment: {B: web}
                    ports: ["81:81"]
                    depends_on: [db]
                  twin: {extends: web, ports: !override ["82:82"], command: !reset null}
                  db: {environment: {FROM: above}, configs: [d]}
                configs: {d: {environment: PATH}}
            """,
            ".env": "WINS=top",
            "lib/base.yaml": """
                services:
                  base: {image: "base:$WINS", env_file: base.env, volumes: ["./x:/x"]}
                  middle:
                    {extends: {service: base}, command: run, environment: [A=1, B=1], ports: [80]}
            """,
            "lib/base.env": "FROM=lib",
            "db/compose.yaml": """
                services:
                  db: {image: "db:$TAG-$WINS", volumes: ["./y:/y", "data:/data"], configs: [c]}
                volumes: {data: }
                configs: {c: {file: db.conf}}
            """,
            "db/db.conf": "size = 1\n",
            "db/.env": "TAG=17\nWINS=below",
            "mq/a.yaml": "services: {mq: {image: mq, volumes: ['./z:/z']}}",
            "mq/b.yaml": "services: {mq: {image: 'mq:$TAG'}}",
            "mq/vars": "TAG=4",
        }
    )
    assert load_and_compare(shop)["db"].task.image == "db:17-top"


def test_profiles(shop):
    text = """
        services:
          web: {image: web, depends_on: {debug: {condition: service_started, required: false}}}
          debug: {image: debug, profiles: [dev, test]}
          tools: {image: tools, profiles: [ops]}
    """
    shop.write({"compose.yaml": text})
    assert list(load_and_compare(shop)) == ["web"]
    assert len(load_and_compare(shop, profiles=("*",))) == 3
    shop.write({".env": "COMPOSE_PROFILES=test,other"})
    assert list(load_and_compare(shop)) == ["web", "debug"]
    assert list(load_and_compare(shop, profiles=("ops",))) == ["web", "tools"]


def test_where_the_app_name_comes_from(shop):
    def app(**options):
        return load_and_compare(shop, "_My Shop.2/compose.yaml", **options)["web"].app

    shop.write({"_My Shop.2/compose.yaml": "services: {web: {image: web}}"})
    assert app() == "myshop2"
    shop.write({"_My Shop.2/compose.yaml": "name: ${A:-named}\nservices: {web: {image: web}}"})
    assert app() == "named"
    shop.write({"_My Shop.2/.env": "COMPOSE_PROJECT_NAME=variable"})
    assert app() == "variable"
    assert app(app="flag") == "flag"
