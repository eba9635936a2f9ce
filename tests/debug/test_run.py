"""`run`, which starts a one-off container and attaches to it."""

import json
import random
import signal

import pytest

from serviced_sched.client import Blocked, Denied, Forbidden
from tests.support.waiting import until


def last_run(site, service):
    return site.admin.runs(service)[0]


def wait_until_removed(site):
    until(lambda: not [each for each in site.runtime.observe() if ".run-" in each.ref.service])


def test_a_service_with_no_image_is_refused(processes):
    with pytest.raises(Blocked, match="use `exec`"):
        processes.admin.run("web", ["true"])


@pytest.mark.full
class TestContainers:
    @pytest.fixture
    def site(self, containers):
        return containers

    def test_it_prints_all_of_a_command_that_ends_at_once_and_is_removed(self, site):
        command = ["sh", "-c", "echo $KEY; echo oops >&2; exit 4"]
        site.define("job", launch="manual", command=command, environment={"KEY": "k"})
        assert site.run("run", "--rm", "job") == (4, b"k\n", b"oops\n")
        wait_until_removed(site)
        assert (last_run(site, "job")["state"], last_run(site, "job")["exit_code"]) == ("failed", 4)

    def test_it_passes_bytes_unchanged_with_the_services_secrets(self, site):
        data = random.Random(2).randbytes(5 * 1024**2)
        script = "cat; echo $KEY $EXTRA $(id -u) $PWD >&2"
        options = {"environment": {"EXTRA": "hunter3"}, "user": "65534", "working_dir": "/tmp"}
        client = site.token("operator", "shop")
        result = client.run("web", ["sh", "-c", script], stdin=data, **options)
        assert result == (0, data, b"open-sesame hunter3 65534 /tmp\n")
        wait_until_removed(site)
        assert last_run(site, "web")["state"] == "succeeded"
        event = [each for each in site.events("run") if each["by"] == client.name][-1]
        assert event["message"].endswith("one-off, and ran a program: sh, as 65534")

    def test_a_large_output_outlasts_a_container_that_has_ended(self, site):
        with site.spawn("run", "web", "--", "head", "-c", 1_200_000, "/dev/zero") as process:
            first = process.stdout.read(1)
            until(lambda: last_run(site, "web")["state"] == "succeeded")
            assert (first + process.stdout.read(), process.wait(60)) == (bytes(1_200_000), 0)

    def test_it_takes_a_terminal_and_keeps_no_log_for_viewers(self, site, docker_client):
        with site.window("run", "web", "--", "sh", rows=33, columns=99) as window:
            until(lambda: window.mode != window.usual_mode)
            window.type("stty size\r")
            window.expect("33 99")
            [row] = site.admin.instances(last_run(site, "web")["id"])
            container = docker_client.api.inspect_container(row["container"])
            assert container["HostConfig"]["LogConfig"]["Type"] == "none"
            assert b"".join(site.token("viewer").logs(row["id"])) == b""
            window.type("exit 6\r")
            assert (window.wait(), window.mode) == (6, window.usual_mode)

    @pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
    def test_the_container_goes_with_its_client(self, site, number, status):
        with site.spawn("run", "web", "--", "sh", "-c", "echo up; exec sleep 600") as process:
            assert process.stdout.readline() == b"up\n"
            process.send_signal(number)
            assert process.wait(60) == status
        wait_until_removed(site)

    def test_a_run_that_cannot_be_placed_says_why_and_is_cancelled(self, site):
        site.define("huge", launch="manual", memory="900G")
        assert site.run("run", "huge", "--dry-run")[0] == 1
        status, out, err = site.run("run", "huge", "--timeout", "4s")
        assert (status, out) == (1, b"")
        assert [b"memory" in line for line in err.splitlines()] == [True, True], err
        until(lambda: last_run(site, "huge")["state"] == "cancelled")

    def test_a_revoked_token_cancels_a_run_that_still_waits(self, site):
        site.define("vast", launch="manual", memory="900G")
        client = site.token("operator", "shop")
        with site.spawn("run", "vast", env={"SERVICED_SCHED_TOKEN": client.secret}) as process:
            until(lambda: site.admin.runs("vast"))
            site.admin.revoke_token(client.name)
            assert process.wait(60) == 3
        until(lambda: last_run(site, "vast")["state"] == "cancelled", timeout=30)
        with pytest.raises(Denied):
            client.run("vast")

    def test_a_container_that_cannot_start_is_no_success(self, site):
        with pytest.raises(Blocked, match=r"did not start.*nobody-at-all"):
            site.admin.run("web", ["true"], user="nobody-at-all")

    def test_a_dry_run_says_where_and_needs_the_privileges(self, site):
        site.define("root", launch="manual", cap_add=["NET_ADMIN"])
        ran = site.run("run", "root", "--dry-run")
        assert ran == (0, b"Would run it in shop.root.run-1/0 on w1.\n", b"")
        with pytest.raises(Forbidden, match="needs capabilities"):
            site.token("operator", "shop").run("root")
        assert site.admin.runs("root") == []

    def test_it_runs_an_action_or_another_entrypoint(self, site):
        site.define("tools", launch="manual", actions={"greet": "echo hello"})
        assert site.run("run", "tools", "-a", "greet", "--", "a  b") == (0, b"hello a  b\n", b"")
        assert site.run("run", "tools", "--entrypoint", "echo x", "--", "y") == (0, b"x y\n", b"")

    def test_a_compose_service_behind_a_profile_is_stored_alone_once_its_app_is_there(
        self, site, tmp_path
    ):
        def write(command, dump="echo done"):
            usual = {
                "image": site.image,
                "pull_policy": "never",
                "x-serviced-sched": {"host": "w1"},
            }
            services = {
                "main": usual | {"command": command, "scale": 0},
                "dump": usual | {"command": dump, "profiles": ["tools"]},
            }
            (tmp_path / "compose.yaml").write_text(
                json.dumps({"name": "kit", "services": services})
            )

        def stored():
            return {row["service"]: row["version"] for row in site.admin.services(app="kit")}

        write("sleep 1")
        assert site.run("run", "dump", cwd=tmp_path)[0] == 2
        assert site.run("apply", ".", cwd=tmp_path)[0] == 0
        write("sleep 2")
        site.define("dump", launch="manual", command="echo another app")
        assert b"would be stored" in site.run("run", "dump", "--dry-run", cwd=tmp_path)[2]
        assert stored() == {"main": 1}
        assert site.run("run", "dump", cwd=tmp_path)[:2] == (0, b"done\n")
        assert stored() == {"main": 1, "dump": 1}
        assert site.run("run", "kit.dump") == (0, b"done\n", b"")

        write("sleep 2", dump="echo newer")
        assert site.run("run", "dump", cwd=tmp_path)[:2] == (0, b"newer\n")
        assert site.run("apply", ".", "--profile", "tools", cwd=tmp_path)[0] == 0
        write("sleep 2", dump="echo not applied")
        assert site.run("run", "kit.dump", cwd=tmp_path)[:2] == (0, b"newer\n")
