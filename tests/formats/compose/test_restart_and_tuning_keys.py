"""Restart policies, rollbacks, tuning, aliases and missing folders."""

from pathlib import Path

import pytest

from serviced_sched.model.task import RestartPolicy, Tmpfs, Ulimit


@pytest.mark.parametrize(
    ("keys", "policy"),
    [
        ("restart: unless-stopped", RestartPolicy()),
        ("restart: no", RestartPolicy("none")),
        ("restart: on-failure:3", RestartPolicy("on-failure", max_attempts=3)),
        ("deploy: {restart_policy: {delay: 5s, window: 0s}}", RestartPolicy(delay=5)),
        (
            "restart: always\ndeploy: {restart_policy: {condition: none, window: 2m}}",
            RestartPolicy("none", window=120),
        ),
    ],
)
def test_both_ways_to_give_a_restart_policy(shop, keys, policy):
    assert (shop.web(keys).task.restart_policy, shop.warning) == (policy, "")


def test_a_rollback_config_is_kept(shop):
    web = shop.web("deploy: {rollback_config: {parallelism: 0}}")
    assert (web.rollback_config.parallelism, web.update_config.parallelism) == (0, 1)


def test_jobs_and_services_that_must_complete_are_one_shot(shop):
    shop.write_web(
        "depends_on: {migrate: {condition: service_completed_successfully}}",
        "  migrate: {image: m, healthcheck: {test: x}}\n"
        "  sweep: {image: s, deploy: {mode: global-job}}\n",
    )
    found = {name: (s.task.one_shot, s.instances) for name, s in shop.load().items()}
    assert found == {"web": (False, 1), "migrate": (True, 1), "sweep": (True, 0)}
    assert shop.load()["sweep"].batch.completions == "per-host"
    assert "no effect: healthcheck (migrate)" in shop.warning


def test_container_names_links_and_network_aliases_become_aliases(shop):
    db = "{image: d, container_name: shop_db, hostname: db, networks: {default: {aliases: [pg]}}}"
    shop.write_web("links: [db:database]\nhostname: localhost", f"  db: {db}\n")
    found = {name: service.task.aliases for name, service in shop.load().items()}
    assert found == {"web": (), "db": ("shop_db", "database", "pg")}


def test_tuning_keys_merge_across_their_forms(shop):
    shop.write_web(
        "sysctls: [a.b=1, c.d=2]\ntmpfs: /run\nextra_hosts: {one: 10.0.0.1}\nread_only: true\n"
        "ulimits: {nofile: {soft: 1, hard: 2}}\nshm_size: 128mb"
    )
    over = """
        services:
          web:
            sysctls: {c.d: 3}
            tmpfs: ["/run:size=1m"]
            extra_hosts: ["two:host-gateway"]
            ulimits: {nofile: 9}
            volumes: [{type: tmpfs, target: /tmp, tmpfs: {size: 1k, mode: 0o1777}}]
    """
    shop.write({"compose.override.yaml": over})
    task = shop.load()["web"].task
    assert (task.sysctls, task.ulimits) == ({"a.b": "1", "c.d": "3"}, (Ulimit("nofile", 9, 9),))
    assert task.tmpfs == (Tmpfs("/run", "size=1m"), Tmpfs("/tmp", "size=1024,mode=1777"))
    assert task.extra_hosts == ("one:10.0.0.1", "two:host-gateway")
    assert (task.read_only, task.shm_size, shop.warning) == (True, 128 << 20, "")


def test_read_only_and_tmpfs_can_be_combined_with_secrets(shop):
    keys = "read_only: true\ntmpfs: [/run, /tmp]\nsecrets: [key]"
    task = shop.web(keys, "secrets: {key: {external: true}}").task
    assert (task.read_only, task.tmpfs, shop.warning) == (True, (Tmpfs("/run"), Tmpfs("/tmp")), "")


def test_missing_folders_of_the_project_are_made_only_when_asked(shop):
    shop.write_web("volumes: [./db/data:/a, ./nginx.conf:/b, ../other:/c]")
    shop.load()
    assert not Path("db").exists()
    shop.load(makes_folders=True)
    made = [Path(name).exists() for name in ("db/data", "nginx.conf", "../other")]
    assert made == [True, False, False]
    missing = shop.warning.splitlines()[-1]
    assert ("db/data" in missing, "nginx.conf" in missing) == (False, True)
