"""How Compose keys are translated, in cases that `docker-compose config` cannot check."""

import io
import re
from pathlib import Path

import pytest

from serviced_sched.cli.commands.definitions import DefinitionFiles
from serviced_sched.cli.offline import SnapshotFile

MANUAL = Path(__file__).parents[3] / "docs" / "compose.md"
HOSTS = """
hosts:
  - {name: bare}
  - {name: boss, labels: {node.role: manager, zone: "a *", node.platform.arch: aarch64}}
  - {name: hand, labels: {node.role: worker, zone: a b, node.platform.os: windows}}
"""


@pytest.mark.parametrize(
    ("constraint", "hosts"),
    [
        ("node.role == manager", "bare boss"),
        ("node.role==Worker", "bare hand"),
        ("node.role != manager", "bare hand"),
        ("node.hostname != boss", "bare hand"),
        ("node.labels.zone == a *", "boss"),
        ("engine.labels.zone != a b", "bare boss"),
        ("node.platform.os == linux", "bare boss"),
        ("node.platform.os == windows", "hand"),
        ("node.platform.arch == aarch64", "boss"),
    ],
)
def test_a_constraint_chooses_hosts(shop, constraint, hosts):
    shop.write_web(f"deploy: {{mode: global, placement: {{constraints: ['{constraint}']}}}}")
    shop.write({"hosts.yaml": HOSTS})
    plan = SnapshotFile(Path("hosts.yaml")).plan(DefinitionFiles([Path()]).document)
    assert sorted(row["host"] for row in plan["placements"]) == hosts.split()


def test_hosts_need_no_role_or_os_label(shop):
    constraints = "[node.role == manager, node.platform.os == linux]"
    shop.write_web(f"deploy: {{placement: {{constraints: {constraints}}}}}")
    shop.write({"hosts.yaml": "hosts: [{name: bare}]"})
    plan = SnapshotFile(Path("hosts.yaml")).plan(DefinitionFiles([Path()]).document)
    assert (plan["warnings"], plan["pending"]) == ([], [])


def test_an_override_without_services_cannot_stand_alone(shop):
    shop.write_web("")
    shop.write({"prod.yaml": "name: prod"})
    assert shop.load("compose.yaml", "prod.yaml")["web"].app == "prod"
    assert shop.refusal("prod.yaml").startswith("prod.yaml: has no services")


def test_one_warning_lists_what_has_no_effect(shop):
    text = """
        services:
          web:
            image: web$TAG
            attach: true
            container_name: shop-web
            links: [db:database]
            volumes: ["~/site:/site:Z", "data:/data"]
          db:
            image: db
            attach: true
            restart: always
            expose: [5432]
            hostname: pg.example.com
            networks: {default: {aliases: [postgres, web]}, back: {ipv4_address: 10.5.0.2}}
        volumes: {data: {external: true}}
        networks: {back: }
    """
    shop.write({"compose.yaml": text})
    shop.load(profiles=("debgu",))
    title, *lines = shop.warning.splitlines()
    assert title == "compose.yaml:"
    assert [line.partition(": ")[2] for line in lines] == [
        "TAG",
        "debgu",
        "attach (web, db)",
        "web (use db)",
        "networks.back.ipv4_address (db)",
        "~/site (web)",
        f"{Path.home()}/site (web)",
    ]


def test_a_fully_supported_file_gives_no_warning(shop):
    shop.web(
        "restart: unless-stopped\nvolumes: [/etc:/host]\ntty: false\nx-mine: 1", "version: '3'"
    )
    assert shop.warning == ""


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("portz: []", "portz: unknown key; did you mean ports?"),
        ("strategy: pack", "strategy: unknown key in a Compose file; put it under `x-serviced"),
        ("ports: [80, '99999:80']", "ports[1]: '99999' is not a port"),
        ("ports: ['80:80', '127.0.0.1:80:80']", "ports: host port 80/tcp is published twice"),
        ("ports: ['[::]:80:80', '[::1]:80:80']", "ports: host port 80/tcp is published twice"),
        ("healthcheck: {test: a, interval: x}", "healthcheck.interval: 'x' is not a duration"),
        ("command: a \\ 'b", "command: cannot be split into words"),
        ("devices: [nvidia.com/gpu=all]", "devices[0]: the scheduler chooses the GPUs"),
        (
            "volumes: [data/db:/db]",
            "volumes[0]: 'data/db' is not a volume's name; start a path with ./",
        ),
        ("volumes: ['c:/data:/data']", "volumes[0]: 'c:/data:/data' is a Windows path"),
        ("volumes: [{source: /a, target: /a}]", "volumes[0]: has no `type`; write it like"),
        ("profiles: a", "profiles: must be a list"),
        ("ports: ['8000-8010:80']", "ports[0]: cannot choose a port from a range"),
        ("ports: 80", "ports: must be a list"),
        ("ports: [{published: 80}]", "ports[0].target: is missing"),
        ("mem_limit: lots", "mem_limit: 'lots' is not a size"),
        ("deploy: {resources: {limits: {cpus: x}}}", "deploy.resources.limits.cpus: 'x' is not"),
        ("deploy: {replicas: -1}", "deploy.replicas: '-1' is not a count"),
        ("deploy: {mode: global, replicas: 2}", "deploy.replicas: a global service"),
        ("deploy: {mode: job}", "deploy.mode: 'job' is neither"),
        ("deploy: {update_config: {order: x}}", "deploy.update_config.order: 'x' is not one of"),
        ("deploy: {placement: {constraints: [a]}}", "deploy.placement.constraints[0]: 'a' is not"),
        (
            "deploy: {placement: {constraints: [node.id == a]}}",
            "deploy.placement.constraints[0]: hosts have no node.id",
        ),
        ("x-serviced-sched: {stratgy: a}", "x-serviced-sched.stratgy: unknown key; did you mean"),
        ("x-serviced-sched: {app: a}", "x-serviced-sched.app: is set by the Compose file itself"),
        ("x-serviced-sched: {image: ''}", "x-serviced-sched.image: is missing or empty"),
        ("restart: alway", "restart: 'alway' is not one of always"),
        ("network_mode: service:vpn", "network_mode: 'service:vpn' is not supported"),
        ("volumes_from: [db]", "volumes_from: is not supported"),
        ("volumes: [data:/data]", "volumes[0]: 'data' is not in the top-level `volumes`"),
        ("volumes: ['C:\\data:/data']", "volumes[0]: 'C:\\\\data:/data' is a Windows path"),
        ("volumes: [/a:b]", "volumes[0]: 'b' must be an absolute path"),
        ("secrets: [key]", "secrets[0]: 'key' is not in the top-level `secrets`"),
        ("configs: [{source: a, mode: 420}]", "configs[0].mode: could be decimal or octal"),
        ("depends_on: [wbe]", "depends_on[0]: there is no service 'wbe'; did you mean web?"),
        (
            "depends_on: {web: {condition: service_completed}}",
            "depends_on.web.condition: 'service_completed' is not service_started",
        ),
        ("env_file: .env", "env_file: there is no file .env"),
        ("user: ${WHO:?who runs it}", "user: needs a value for WHO (who runs it)"),
        ("user: ${WHO", "user: has a malformed variable"),
        ("user: ${WHO:-a", "user: has a malformed variable"),
        ("extends: web", "extends: leads back to this service"),
        ("extends: base", "extends: compose.yaml has no service 'base'"),
        ("extends: {file: a.yaml, service: a}", "extends.file: there is no file a.yaml"),
    ],
)
def test_a_refusal_names_the_line_the_key_and_the_fix(shop, keys, message):
    shop.write_web(keys)
    assert shop.refusal().startswith(f"compose.yaml:4: services.web.{message}")


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("web: {image: a}", "indent it below `services:`"),
        ("services:\n  web:\n  image: a", "indent `image:` below a service's name"),
        ("services:\n  web: {image: a}\n  volumes: {data: }", "start `volumes:` at the margin"),
        ("services: {web: {image: a, profiles: [b, a]}}", "add --profile with a or b"),
    ],
)
def test_a_badly_structured_file_is_refused_with_the_fix(shop, text, fix):
    shop.write({"compose.yaml": text})
    assert shop.refusal().endswith(fix)


def test_values_that_mean_the_default_or_nothing(shop):
    web = shop.web(
        "healthcheck: {test: a, interval: 0s, timeout: 0s, retries: 0}\n"
        "mem_limit: -1\ngpus: [{count: 0}]\ndepends_on: [idle]",
        "  idle: {image: a, deploy: {replicas: 0}}",
    )
    check = web.task.healthcheck
    assert (check.interval, check.timeout, check.retries) == (30, 30, 3)
    assert (web.task.limits, web.task.devices, web.depends_on) == (None, (), ())


@pytest.mark.parametrize("check", ["{test: [NONE, a]}", "{test: a, disable: true}"])
def test_waiting_for_a_check_that_is_off_warns(shop, check):
    rest = f"  db: {{image: db, healthcheck: {check}}}"
    shop.write_web("depends_on: {db: {condition: service_healthy}}", rest)
    assert shop.load()["db"].task.healthcheck is None
    assert (
        "health check is disabled, but another service waits for it to be healthy" in shop.warning
    )


def test_mistakes_that_compose_accepts_only_warn(shop):
    task = shop.web(
        "healthcheck: {test: [CMD-SHELL, pg_isready, -U, me]}\n"
        "command: a && b\nenvironment: ['KEY:hunter2']"
    ).task
    assert task.healthcheck.test == ("/bin/sh", "-c", "pg_isready", "-U", "me")
    assert [line.rpartition(": ")[2] for line in shop.warning.splitlines()[1:]] == [
        "KEY without = (web)",
        "web",
        "command (web)",
    ]


def test_relative_paths_written_on_windows(shop):
    shop.write({"conf/a.env": "A=1"})
    task = shop.web("env_file: .\\conf\\a.env\nvolumes: ['.\\conf:/conf']").task
    assert (task.environment, task.volumes[0].source) == ({"A": "1"}, f"{Path.cwd()}/conf")


def test_a_volume_that_only_names_a_folder_is_a_bind_mount(shop):
    rest = "volumes: {data: {driver_opts: {type: none, o: bind, device: /etc}}}"
    [volume] = shop.web("volumes: [data:/data:ro]", rest).task.volumes
    assert (volume.type, volume.source, volume.read_only) == ("bind", "/etc", True)
    assert shop.warning == ""


def test_a_shared_volume_gives_no_warning(shop):
    shop.web(
        "volumes: [site:/site]", "  php: {image: php, volumes: [site:/site]}\nvolumes: {site: }"
    )
    assert shop.warning == ""


def test_a_problem_is_shown_in_the_file_that_has_it(shop):
    shop.write_web("extends: {file: lib/base.yaml, service: base}")
    shop.write(
        {
            "lib/base.yaml": "services:\n  base:\n    cpus: many",
            "compose.override.yml": "services:\n  web:\n    ports: !override\n    - 80\n    - x",
        }
    )
    assert [line.split(": ")[:2] for line in shop.refusal().splitlines()] == [
        ["lib/base.yaml:3", "services.base.cpus"],
        ["compose.override.yml:5", "services.web.ports[1]"],
    ]


def test_a_service_without_an_image_is_refused(shop):
    text = "services:\n  a: {build: .}\n  b: {image: $IMAGE, command: ls}"
    shop.write({"compose.yaml": text})
    empty, unset = shop.refusal().splitlines()
    assert empty.startswith("compose.yaml:3: services.b.image: is missing or empty")
    assert unset.endswith("are empty: IMAGE")


def test_a_dependency_in_another_profile_names_the_flag(shop):
    shop.write_web("depends_on: [db]", "  db: {image: db, profiles: [data]}")
    assert shop.refusal().endswith("add --profile data")


def test_native_keys_override_compose_keys(shop):
    web = shop.web(
        "healthcheck: {test: 'true'}\nx-serviced-sched: {healthcheck: {http: 80}, strategy: pack}"
    )
    assert (web.strategy, web.task.healthcheck.http.port) == ("pack", 80)


def test_labels_of_deploy_win(shop):
    web = shop.web("labels: {a: own, b: own}\ndeploy: {labels: [b=deployed]}")
    assert web.task.labels == {"a": "own", "b": "deployed"}


def test_anonymous_volumes_and_host_network_ports_get_the_nearest_equivalent(shop):
    task = shop.web("volumes: [/cache]").task
    assert [(volume.target, volume.per_instance) for volume in task.volumes] == [("/cache", True)]
    [port] = shop.web("network_mode: host\nports: ['8080:80']").task.ports
    assert port.published == 80


def test_names_with_dots_are_changed_wherever_they_are_used(shop):
    rest = "  my.db: {image: db}\nsecrets: {site.key: {file: key}}"
    web = shop.web("depends_on: [my.db]\nsecrets: [site.key]", rest)
    [secret], [source] = web.task.secrets, shop.definitions.secret_sources
    assert (web.depends_on, secret.target) == (("my-db",), "/run/secrets/site.key")
    assert secret.source == source.name == "site-key"
    assert "my.db as my-db" in shop.warning


def test_folders_are_apps_of_their_own_and_mix_with_native_files(shop):
    web = "services: {web: {image: web}}"
    shop.write({"a/compose.yaml": web, "b/docker-compose.yml": web})
    shop.write({"more.yaml": "services: {db: {image: db}}", "n.yaml": "services: [{name: n}]"})
    shop.load("a", "n.yaml", "b", "more.yaml")
    assert [s.key for s in shop.definitions.services] == ["a.web", "default.n", "b.web", "b.db"]


def test_standard_input_is_in_the_current_folder(shop, monkeypatch):
    shop.write({".env": "TAG=2"})
    text = b"services: {web: {image: 'web:$TAG'}}"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text)))
    web = shop.load("-")["web"]
    assert (web.app, web.task.image) == ("shop", "web:2")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("app: a\nservices: {web: {image: a}}", {}, "must be a list, not a map"),
        ("services: {name: web, image: a}", {}, "must be a list, not a map"),
        ("services: [{name: a, ports: !reset []}]", {}, "the YAML tag !reset is not supported"),
        ("services: [{name: a}]", {"app": "b"}, "are for Compose files"),
    ],
)
def test_a_native_file_is_not_taken_for_compose(shop, text, options, message):
    shop.write({"a.yaml": text})
    assert message in shop.refusal("a.yaml", **options)


@pytest.mark.parametrize(
    ("include", "message"),
    [
        ("[compose.yaml]", "includes itself"),
        ("[a.yaml, b.yaml]", "b.yaml:1: services.db: is also included from a.yaml:1"),
        ("['oci://example/app']", "only local files are read"),
    ],
)
def test_a_bad_include_is_refused(shop, include, message):
    shop.write({f"{name}.yaml": f"services: {{db: {{image: {name}}}}}" for name in "ab"})
    shop.write({"compose.yaml": f"include: {include}"})
    assert message in shop.refusal()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"A=1\n\nB='hunter2\n", ".env:3: is not a variable"),
        (b"B hunter2", ".env:1: is not a variable"),
        (b"B=${hunter2", ".env:1: has a malformed variable"),
        ("B=hunter2".encode("utf-16"), ".env:1: is not UTF-8 text"),
    ],
)
def test_a_bad_env_file_is_refused_without_quoting_it(shop, content, message):
    shop.write_web("")
    shop.write({".env": content})
    assert shop.refusal().startswith(message)
    assert "hunter2" not in shop.refusal()


def test_the_manuals_example_is_valid(shop):
    [example] = re.findall(r"```yaml\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    shop.write({"compose.yaml": example})
    assert shop.load()["web"].min_available == 2


def test_autoscale_goes_under_the_extension_key(shop):
    own = "{min_instances: 2, max_instances: 9, autoscale: {cpu: 70%}}"
    web = shop.web(f"cpus: 0.5\ndeploy: {{replicas: 3}}\nx-serviced-sched: {own}")
    assert (web.autoscale.cpu, web.instances, web.max_instances) == ("70%", 3, 9)
    shop.write_web("deploy: {mode: global}\nx-serviced-sched:\n  autoscale: {cpu: 70%}")
    assert "compose.yaml:6: " in shop.refusal()
    assert "a per-host service has no count" in shop.refusal()
    shop.write_web("autoscale: {cpu: 70%}")
    assert "put it under `x-serviced-sched:`" in shop.refusal()
