"""A service's page in Chromium, against a real scheduler and real workers with a fake runtime."""

import re

import pytest
from playwright.sync_api import expect

from tests.dashboard.chromium import link
from tests.dashboard.locators import button, cell
from tests.support.awkward import AWKWARD, SHOWN
from tests.support.stage import TOKEN, Stage, host
from tests.support.waiting import until

pytestmark = pytest.mark.full

M = 1024**2
QUICK = {"healthcheck": {"test": "true", "interval": 0.2}, "update_config": {"monitor": "0s"}}
WEB = {
    "name": "web",
    "instances": 2,
    "cpu": 1,
    "memory": "512M",
    "limits": {"memory": "1G"},
} | QUICK
MARKUP = "<img src=x onerror=alert(1)></pre>&amp;"


@pytest.fixture
def stage(tmp_path):
    """shop.web is at its second version, with one instance on each of two hosts."""
    with Stage(tmp_path) as stage:
        stage.add_workers(host("a1"), host("a2"))
        for image in ("web:1", "web:2"):
            stage.behave(image, cpu=0.25, memory=100 * M, output=f"this is {image}\n".encode())
            stage.apply("shop", WEB | {"image": image})
        yield stage


@pytest.fixture
def visit_web(page, stage):
    def visit(token=TOKEN):
        page.goto(f"{link(stage, token)}&service=shop.web")
        expect(page.locator("#instances tbody tr")).to_have_count(2)
        return page

    return visit


def confirm_button(page):
    return page.locator("#confirm-change")


def command_count(stage):
    return stage.client.events()["cursor"].partition(".")[0]


def write_log(stage, index, output):
    name = stage.client.instances("web")[index]["host"]
    runtime = stage.runtimes[name]
    [ref] = (each.ref for each in runtime.observe() if each.ref[:2] == ("shop.web", index))
    runtime.write_log(ref, output)


def test_the_page_has_its_own_address_and_says_what_is_measured(visit, stage):
    page = visit()
    expect(cell(page, "a1")).to_contain_text("reserved: memory 3% · CPU 13%")
    cell(page, "a1").click()
    expect(page.locator("#host-facts")).to_contain_text(
        "Memory, reserved512M of 16GMemory, measured100M of 16GCPU, reserved1 of 8CPU, measured0.25"
    )
    page.get_by_role("link", name="Open shop.web").click()
    page.reload()
    assert page.url == f"{stage.url}/#service=shop.web"
    expect(page).to_have_title("shop.web · serviced-sched")
    expect(page.locator("#map")).to_be_hidden()
    expect(page.get_by_role("region", name="CPU")).to_have_text("CPU, measured0.5 cores2 reserved")
    expect(page.get_by_role("region", name="Memory")).to_contain_text("200M1G reserved · limit 2G")
    expect(page.locator("#instances tbody tr").first).to_contain_text(
        re.compile(r"web/0a\drunning.*0.251 reserved100M512M reserved")
    )
    expect(page.locator("#versions tbody tr")).to_have_text(
        [re.compile("^2.*web:2changed imagecurrent"), re.compile("^1.*web:1Roll back")]
    )
    expect(page.locator("#service-events")).to_contain_text("apply shop.web · changed: image")
    expect(page.locator("#log")).to_have_text("this is web:2")

    page.go_back()
    expect(page.locator("#map .host")).to_have_count(2)
    expect(page.locator("#service")).to_be_hidden()


def test_an_autoscaled_service_shows_its_bounds_target_and_state(visit_web, stage):
    stage.apply("shop", WEB | {"image": "web:2", "max_instances": 2, "autoscale": {"cpu": "70%"}})
    notices = visit_web().locator("#service-notices")
    expect(notices).to_contain_text("Autoscaled from 1 to 2 instances, aiming at cpu 70% of 1000m.")
    stage.client.command("hold", "web")
    expect(notices).to_contain_text("State: held (it is held).")


def test_a_figure_that_is_missing_is_not_shown_as_zero(visit_web, stage):
    page = visit_web()
    memory = page.get_by_role("region", name="Memory")
    expect(memory).to_contain_text("200M")
    stage.runtimes["a1"].down = True
    expect(memory).to_contain_text(re.compile("100M.*1 of 2 not measured"))
    expect(page.locator("#instances").get_by_role("img", name="not measured")).to_have_count(2)
    stage.runtimes["a2"].down = True
    expect(memory.locator(".figure")).to_have_text("—")


def test_logs_follow_stay_text_and_wait_for_their_reader(visit_web, stage):
    page = visit_web()
    log, note = page.locator("#log"), page.locator("#log-note")
    write_log(stage, 1, f"\x1b[31m{MARKUP}\x1b[0m\n\tat x\r\n{AWKWARD}\n".encode() + b"\xff\n")
    page.get_by_label("Container").select_option(index=1)
    expect(log).to_contain_text(MARKUP)
    shown = SHOWN.replace(r"\r\n", "\n")
    assert log.text_content() == f"this is web:2\n{MARKUP}\n\tat x\n{shown}\n\ufffd"
    expect(page.locator("main img")).to_have_count(0)

    write_log(stage, 1, b"".join(b"line %d\n" % number for number in range(600)))
    expect(log).to_have_text(re.compile(r"^line 100\s.*line 599$", re.DOTALL))
    log.press("Home")
    expect(note).to_contain_text("Paused")
    write_log(stage, 1, b"the latest\n")
    log.press("End")
    expect(log).to_contain_text("the latest")

    stage.apply("shop", WEB | {"image": "web:1"})
    expect(log).to_have_text("this is web:1")
    expect(page.get_by_label("Container").locator(":checked")).to_contain_text("web/1")


def test_scale_restart_and_rollback_do_what_their_previews_show(visit_web, stage):
    page = visit_web()
    outcome, rows = page.locator("#change-outcome"), page.locator("#change-rows li")
    before = command_count(stage)
    button(page, "Scale…").click()
    expect(outcome).to_have_text("This would change nothing.")
    expect(confirm_button(page)).to_be_disabled()
    field = page.get_by_role("spinbutton", name="Instances")
    for typed, shown in (
        ("1.5", "Type a whole number"),
        ("1", "1 instance would stop."),
        ("18", "14 instances would start.2 instances would have no host."),
        ("4", "2 instances would start."),
    ):
        field.fill(typed)
        expect(outcome).to_contain_text(shown)
    previewed = rows.all_text_contents()
    assert command_count(stage) == before
    button(page, "Scale to 4").click()
    expect(page.locator("#instances tbody tr")).to_have_count(4)
    expect(page.get_by_role("region", name="Ready")).to_contain_text("4 of 4")
    started = stage.client.instances("web")[2:]
    assert previewed == [f"shop.web/{row['index']}on {row['host']}start" for row in started]

    old = {row["id"] for row in stage.client.instances("web")}
    button(page, "Restart…").click()
    expect(outcome).to_contain_text("4 instances would be replaced.")
    confirm_button(page).click()
    until(lambda: old.isdisjoint(row["id"] for row in stage.client.instances("web")))
    until(lambda: stage.client.services("web")[0]["settled"])

    button(page, "Roll back to version 1").click()
    expect(outcome).to_contain_text("4 instances would be replaced. It changes image.")
    confirm_button(page).click()
    expect(page.get_by_role("region", name="Version")).to_contain_text("web:1")
    expect(page.get_by_role("dialog")).to_be_hidden()


def test_a_preview_that_no_longer_holds_is_shown_again_and_not_carried_out(visit_web, stage):
    page = visit_web()
    outcome, rows = page.locator("#change-outcome"), page.locator("#change-rows")
    button(page, "Scale…").click()
    page.keyboard.type("3")
    expect(rows).to_contain_text("shop.web/2on a1")

    def wanted():
        return stage.client.services("web")[0]["instances"]

    stage.client.cordon("a1")
    confirm_button(page).dblclick(delay=300)
    expect(outcome).to_contain_text("nothing was done")
    expect(rows).to_contain_text("shop.web/2on a2")
    assert wanted() == 2

    def let_a_colleague_go_first(route):
        if "expect" in route.request.post_data_json:
            stage.client.scale("web", 5)
        route.continue_()

    page.route("**/scale", let_a_colleague_go_first)
    confirm_button(page).click()
    expect(outcome).to_contain_text(re.compile("nothing was done.*2 instances would stop"))
    assert wanted() == 5


def test_a_viewer_has_no_buttons_and_another_apps_token_no_page(visit_web, stage):
    page = visit_web(stage.token("viewer", "shop"))
    expect(page.locator("#log")).to_have_text("this is web:2")
    expect(page.get_by_role("region", name="Memory")).to_contain_text("200M")
    expect(page.locator("#service").get_by_role("button")).to_have_count(0)

    page.goto(f"{link(stage, stage.token('operator', 'blog'))}&service=shop.web")
    expect(page.locator("#service-notices")).to_contain_text("is limited to app blog")
    expect(page.locator("#service").get_by_role("button")).to_have_count(0)
    assert "web:2" not in page.content()


def test_an_unknown_or_removed_service_is_named_as_text(visit_web, stage):
    page = visit_web()
    stage.client.command("remove", "web")
    expect(page.locator("#service-notices")).to_contain_text("no service named 'shop.web'")
    expect(page.locator("#service-body")).to_be_hidden()
    page.evaluate("text => { location.hash = new URLSearchParams({ service: text }) }", MARKUP)
    expect(page.locator("#service-title")).to_have_text(MARKUP)
    expect(page.locator("#service-notices")).to_contain_text("no service named")
    expect(page.locator("main img")).to_have_count(0)


def test_the_keyboard_does_it_all_in_a_narrow_window(visit, stage):
    page = visit()
    page.set_viewport_size({"width": 320, "height": 600})
    press, opener = page.keyboard.press, page.get_by_role("link", name="Open shop.web")
    button(page, "shop.web").focus()
    press("ArrowRight")
    expect(opener).to_be_focused()
    press("Enter")
    expect(page.locator("#service-title")).to_be_focused()
    expect(page.locator("#log")).to_have_text("this is web:2")
    assert page.evaluate("document.documentElement.scrollWidth") == 320

    for key in ("Tab", "Enter", "3"):
        press(key)
    expect(confirm_button(page)).to_be_enabled()
    assert page.get_by_role("dialog").evaluate("e => e.scrollWidth <= e.clientWidth")
    for key in ("Tab", "Tab", "Enter"):
        press(key)
    expect(page.locator("#instances tbody tr")).to_have_count(3)
    expect(button(page, "Scale…")).to_be_focused()
    for key in ("Shift+Tab", "Enter"):
        press(key)
    expect(opener).to_be_focused()


def test_the_previous_containers_log_shows_why_a_release_was_rolled_back(visit_web, stage):
    page = visit_web(stage.token("viewer", "shop"))
    stage.behave("web:3", exits_after=0, exit_code=3, output=b"Traceback: no such table\n")
    update = {"update_config": {"monitor": "5s", "failure_action": "rollback"}}
    stage.apply("shop", WEB | update | {"image": "web:3"}, wait=False)
    expect(page.locator("#service-notices")).to_contain_text("Rolled back")

    failed = page.locator("#log-source option", has_text="previous · version 3 · failed with 3")
    page.get_by_label("Container").select_option(failed.get_attribute("value"))
    expect(page.locator("#log")).to_contain_text("Traceback: no such table")


def test_runs_are_listed_with_their_exit_codes_and_logs(visit, stage):
    dump = {"name": "dump", "image": "dump", "memory": "4G", "schedule": "0 3 29 2 *"}
    stage.behave("dump", exits_after=0, exit_code=7, output=b"disk full\n")
    stage.apply("shop", dump | {"batch": {"retries": 0}})
    page = visit()
    listed = button(page.locator("#services"), "shop.dump")
    expect(listed).to_contain_text("scheduled")
    stage.client.start_run("dump")
    expect(listed).to_contain_text("failed")
    expect(page.locator("#tile-instances")).to_contain_text("2 of 2")

    page.get_by_role("link", name="Open shop.dump").click()
    runs = page.locator("#runs tbody tr")
    expect(runs).to_have_text([re.compile("^1manual by adminfailed.*0 of 11 failed7Logs")])
    expect(page.get_by_role("region", name="Ready")).to_contain_text(re.compile("Next run.*Feb"))
    expect(page.locator("#log")).to_have_text("disk full")
    expect(page.locator("#service-actions").get_by_role("button")).to_have_count(0)

    stage.behave("dump", memory=300 * M, output=b"dumping\n")
    stage.client.start_run("dump")
    expect(page.locator("#instances tbody tr")).to_have_text([re.compile("^dump.run-2/0.*300M")])
    button(page, "Logs of run 2").click()
    expect(page.locator("#log")).to_have_text("dumping")
    button(page, "Logs of run 1").click()
    expect(page.locator("#log")).to_have_text("disk full")
    page.get_by_role("link", name="Cluster").click()
    expect(page.locator("#map .chip", has_text="dump")).to_have_text("dump")


def test_each_version_shows_its_build(visit, stage):
    for digit in "12":
        for runtime in stage.runtimes.values():
            runtime.load(f"api:{digit}", f"sha256:{digit * 64}")
        stage.apply("shop", QUICK | {"name": "api", "image": f"api:{digit}"})
        until(lambda: stage.client.services("api")[0]["digest"])
    page = visit()
    page.goto(f"{stage.url}/#service=shop.api")
    first, second = "api:1@111111111111", "api:2@222222222222"
    expect(page.locator("#versions tbody tr")).to_contain_text([second, first])
    expect(page.get_by_role("region", name="Version")).to_contain_text(second)
    button(page, "Roll back…").click()
    expect(page.locator("#change-version")).to_contain_text(first)
