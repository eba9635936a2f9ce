"""Which of a project's paths are sent, which the hosts create, and which they must have."""

from pathlib import Path

import pytest

from serviced_sched.formats.local_mounts import plan_mounts

FILES = {"nginx.conf": "", "site/index.html": "", "data/rows": "", "logs/.gitkeep": ""}
BIND = "type: bind, target: /a, source:"


def outcome(shop, web, other="", profiles=""):
    """Returns what becomes of the mount that `web` has at /a."""
    text = f"""
        services:
          web: {{image: web, volumes: [{web}]}}
          other: {{image: web, volumes: [{other}], profiles: [{profiles}]}}
    """
    shop.write(FILES | {"compose.yaml": text})
    shop.load()
    plan = plan_mounts(shop.definitions)
    assert bool(plan.warnings) >= bool(plan.expected)
    if plan.conflicts:
        return "refused"
    kinds = {"sent": plan.sent, "created": plan.created, "expected": plan.expected}
    found = [
        k for k, ms in kinds.items() for m in ms if (m.service, m.target) == ("shop.web", "/a")
    ]
    return found[0] if found else "the host's"


@pytest.mark.parametrize(
    ("web", "other", "expected"),
    [
        ("./nginx.conf:/a:ro", "", "sent"),
        ("./site:/a:ro", "./site:/b:ro", "sent"),
        ("../common:/a:ro", "", "sent"),
        ("./site:/a:ro", "/:/host", "sent"),
        (f"{{{BIND} site, read_only: true, bind: {{create_host_path: true}}}}", "", "sent"),
        (f"{{{BIND} /etc/x, read_only: true, x-serviced-sched: {{send: true}}}}", "", "sent"),
        ("/etc/ssl:/a:ro", "", "the host's"),
        ("~/.ssh:/a:ro", "", "the host's"),
        (f"{{{BIND} site, read_only: true, x-serviced-sched: {{send: false}}}}", "", "the host's"),
        (f"{{{BIND} new, x-serviced-sched: {{shared: true}}}}", "", "the host's"),
        ("'./site/{{.Task.Slot}}:/a:ro'", "", "the host's"),
        ("./backups:/a", "", "created"),
        ("./logs:/a", "", "created"),
        ("./conf.d:/a", "", "created"),
        ("./data:/a", "", "expected"),
        ("./nginx.conf:/a", "", "expected"),
        ("./app.db:/a", "", "expected"),
        ("../backups:/a", "", "expected"),
        (f"{{{BIND} new, bind: {{create_host_path: false}}}}", "", "expected"),
        # Creating data/new would make an empty `data` appear.
        ("./data/new:/a", "./data:/b", "expected"),
        # A copy would not show what the other service writes.
        ("./certs:/a:ro", "./certs:/b", "created"),
        ("./site:/a:ro", "./site:/b", "expected"),
        ("./site/index.html:/a:ro", "./site:/b", "expected"),
        ("./site:/a:ro", "./site/uploads:/b", "refused"),
        ("./site:/a:ro, ./site/uploads:/a/uploads", "./site/uploads:/b", "sent"),
    ],
)
def test_a_mount_is_sent_only_if_nothing_writes_to_it(shop, web, other, expected):
    assert outcome(shop, web, other) == expected


def test_a_writer_counts_even_if_its_profile_is_off(shop):
    assert outcome(shop, "./certs:/a:ro", "./certs:/b", "tools") == "created"


def test_a_folder_with_files_is_never_created_empty_in_silence(shop):
    assert outcome(shop, f"{{{BIND} data, bind: {{create_host_path: true}}}}") == "created"
    assert "are not sent" in plan_mounts(shop.definitions).warnings[0]


def test_a_writable_mount_cannot_be_sent(shop):
    shop.write_web(f"volumes: [{{{BIND} site, x-serviced-sched: {{send: true}}}}]")
    assert "mount it read-only" in shop.refusal()


def test_a_definition_file_sends_its_relative_paths_too(shop):
    shop.write(
        {"a/app.yaml": "services: [{name: web, image: web, volumes: ['./x:/a:ro', /y:/b:ro]}]"}
    )
    shop.load("a/app.yaml")
    assert [mount.path for mount in plan_mounts(shop.definitions).sent] == [Path.cwd() / "a/x"]
