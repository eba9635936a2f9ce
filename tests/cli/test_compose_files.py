import os

import httpx
import pytest

from tests.support.containers import remove_cluster
from tests.support.waiting import until

WITH_SECRETS = """
services:
  web: {image: web, secrets: [key, token], deploy: {replicas: 0}}
secrets:
  key: {file: key.txt}
  token: {environment: TOKEN}
"""
REAL = """
services:
  web:
    image: ${IMAGE}
    init: true
    command: sh -c 'cat /run/secrets/* /motd /site/page > /tmp/index.html; echo $$WHO >> /tmp/index.html; exec httpd -f -p 8080 -h /tmp'
    env_file: web.env
    ports: [8080]
    volumes: [./site:/site:ro]
    secrets: [key, token]
    configs: [motd]
    healthcheck: {test: wget -q -O /dev/null http://127.0.0.1:8080/}
    deploy:
      replicas: 2
      placement: {constraints: [node.role == manager], max_replicas_per_node: 1}
    profiles: [front]
secrets:
  key: {file: key.txt}
  token: {environment: TOKEN}
configs:
  motd: {content: "config "}
"""  # noqa: E501


def secrets_of(live, app):
    return {row["name"]: row["updated"] for row in live.client.secrets() if row["app"] == app.name}


@pytest.fixture
def folder(live, app):
    live.write(f"{app.name}/compose.yaml", WITH_SECRETS)
    live.write(f"{app.name}/key.txt", "hunter2")
    return app.name


def test_apply_stores_the_secrets_that_are_missing_and_shows_none(live, app, folder):
    runs = [
        live.run(*words, folder, TOKEN="hunter3")
        for words in (["plan"], ["plan", "--out", "saved.json"], ["convert"])
    ]
    assert ["secret set" in run.err for run in runs] == [False, True, True]
    assert not secrets_of(live, app)

    runs.append(live.run("apply", folder, TOKEN="hunter3"))
    stored = secrets_of(live, app)
    assert set(stored) == {"key", "token"}
    assert "cannot start" not in runs[-1].err

    live.write(f"{folder}/key.txt", "hunter4")
    change = live.write(f"{folder}/change.yaml", "services: {other: {image: web, scale: 0}}")
    runs.append(live.run("plan", folder))
    assert f"differs from the stored secret {app['key']}" in runs[-1].err
    runs.append(live.run("apply", folder, change, status=1))
    assert f"`secret set {app['key']} --file {folder}/key.txt`" in runs[-1].err
    assert set(app.services()) == {"web"}

    live.write(f"{folder}/key.txt", "hunter2")
    runs.append(live.run("apply", folder))
    assert f"kept the stored value of {app['token']};" in runs[-1].err
    assert secrets_of(live, app) == stored
    shown = [run.out + run.err for run in runs] + [(live.folder / "saved.json").read_text()]
    assert "hunter" not in "".join(shown)


def test_setting_a_secret_without_its_app_is_refused_if_an_app_has_that_name(live, app):
    name = f"password_of_{app.name}"
    live.client.set_secret(app.name, name, "old")
    file = live.write("new.txt", "new")
    assert f"Say {app[name]}" in live.run("secret", "set", name, "--file", file, status=2).err
    assert [row["app"] for row in live.client.secrets() if row["name"] == name] == [app.name]
    assert live.client.compare_secret(app.name, name, "old") == {"same": True}


def test_an_apply_that_is_refused_leaves_no_secret(live, app, folder):
    assert f"secret set {app['token']}" in live.run("plan", folder).err
    refusal = live.run("apply", folder, status=2).err
    assert "compose.yaml:6: secrets.token: TOKEN has no value" in refusal

    text = "services:\n  web: {depends_on: [web], deploy: {replicas: 1}}"
    loop = live.write(f"{folder}/loop.yaml", text)
    assert "loop.yaml:2" in live.run("apply", folder, loop, status=2, TOKEN="a").err
    assert not secrets_of(live, app)
    assert not app.services()


@pytest.mark.parametrize(
    ("network", "replicas", "warned"), [("local", 2, False), ("local", 3, True), (None, 3, False)]
)
def test_a_fixed_port_on_more_replicas_than_hosts_says_what_to_do(
    machine, network, replicas, warned
):
    web = {"image": "web", "ports": ["8080:80"], "deploy": {"replicas": "$N"}}
    machine.write("shop/compose.yaml", {"services": {"web": web}})
    machine.write("n.env", f"N={replicas}")
    hosts = [{"name": "a"}, {"name": "b"}, {"name": "c", "pool": "other"}]
    keys = {"network": network} if network else {}
    machine.write("hosts.yaml", {"hosts": [each | keys for each in hosts]})
    flags = ("--cluster", "hosts.yaml", "--env-file", "n.env", "--app", "vote")
    warnings = machine.run("plan", "shop", *flags, status=int(warned)).err
    assert ("vote.web has 3 instances, but a host has only one port 8080" in warnings) == warned
    assert ('write the port as "80"' in warnings) == warned


def test_up_runs_a_compose_folder(machine, docker_client, busybox_image, request):
    files = {
        "compose.yaml": REAL,
        "compose.override.yaml": "services: {idle: {image: $IMAGE, scale: 0}}",
        ".env": f"IMAGE={busybox_image}\r\nTOKEN='hunter3 '",
        "web.env": "WHO=variable",
        "key.txt": "hunter2 ",
        "site/page": "bind ",
    }
    for name, text in files.items():
        machine.write(f"shop/{name}", text)
    docker = {name: value for name, value in os.environ.items() if name.startswith("DOCKER_")}
    up = machine.up("shop", "--hosts", 2, "--profile", "front", **{"DOCKER_HOST": None} | docker)
    cluster = machine.client.status()["cluster"]
    request.addfinalizer(lambda: remove_cluster(docker_client, cluster))

    until(lambda: all(row["settled"] for row in machine.client.services()), what="the services")
    rows = machine.client.instances()
    assert sorted((row["app"], row["host"]) for row in rows) == [
        ("shop", "host-1"),
        ("shop", "host-2"),
    ]
    for [port] in (row["ports"] for row in rows):
        page = httpx.get(f"http://{port['address']}:{port['published']}", trust_env=False)
        assert page.text == "hunter2 hunter3 config bind variable\n"
    assert up.signal() == 0
    assert "hunter" not in up.out + up.err
    assert "secret set" not in up.err
