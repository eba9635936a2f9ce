"""The dashboard in Chromium, against a real scheduler."""

import re

import pytest
from playwright.sync_api import expect

from serviced_sched.store.interface import StoreUnavailable
from tests.dashboard.clusters import fill_large_cluster
from tests.dashboard.locators import button, cell
from tests.support.stage import TOKEN, host


def command_count(stage):
    """Returns how many operators' commands have been stored."""
    return stage.client.events()["cursor"].partition(".")[0]


def unbalance(stage):
    stage.apply("shop", {"name": "api", "instances": 8, "memory": "2G", "cpu": 1})
    stage.join(host("c1", zone="c"), host("c2", zone="c"))


@pytest.mark.full
def test_the_form_signs_in_and_out(page, stage):
    page.goto(stage.url)
    page.get_by_label("Token").fill("a guess")
    page.keyboard.press("Enter")
    expect(page.locator("#refusal")).to_contain_text("the token was refused")

    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator("#map .host")).to_have_count(4)

    button(page, "Sign out").click()
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0
    assert "shop" not in page.content()


@pytest.mark.full
def test_a_link_signs_in_until_its_token_is_revoked(visit, stage):
    page = visit(stage.token("operator"))
    page.goto(stage.url)
    expect(page.locator("#identity")).to_have_text("operator")

    stage.client.revoke_token("operator")
    expect(page.locator("#refusal")).to_contain_text("revoked")
    assert "shop" not in page.content()


@pytest.mark.full
def test_a_dropped_file_or_query_is_retried_but_a_change_is_not(page, visit, stage):
    unbalance(stage)
    for path in ("dashboard/map.js", "v1/rebalance"):
        page.route(f"**/{path}", lambda route: route.abort(), times=1)
    visit()
    button(page, "Preview rebalance").click()
    expect(page.locator("#rebalance-moves li")).to_have_count(4)

    page.route("**/v1/rebalance", lambda route: route.abort(), times=1)
    button(page, "Run rebalance").click()
    expect(page.locator("#rebalance-outcome")).to_contain_text("It may have been stored")
    assert stage.client.jobs() == []


def test_the_page_follows_changes_to_the_cluster(visit, stage):
    page = visit()
    assert page.url == f"{stage.url}/"  # the token has left the address bar
    zone = page.get_by_role("group", name="pool default, zone a")
    expect(zone.get_by_role("option")).to_have_text(
        [re.compile("^a1.*web"), re.compile("^a2.*web")]
    )
    expect(page.locator("#tile-instances")).to_contain_text("4 of 4")
    expect(page.locator("#tile-redundancy")).to_contain_text("Redundant")
    expect(page.locator("#tile-score")).to_contain_text("0.0000")

    stage.apply("shop", {"name": "db", "memory": "1G", "host": "a1"})
    stage.apply(
        "shop",
        {"name": "web", "instances": 4, "memory": "2G", "cpu": 1, "image": "slow"},
        {"name": "huge", "instances": 3, "memory": "20G"},
        {"name": "crash", "image": "broken", "host": "b1"},
        wait=False,
    )
    stage.client.cordon("a2")
    expect(button(page, "shop.web")).to_contain_text(re.compile("updating.*0 of 4 updated"))
    expect(button(page, "shop.crash")).to_contain_text(re.compile("failing.*exited with status 1"))
    expect(cell(page, "b1")).to_have_attribute("data-mark", "failing")
    expect(cell(page, "a2")).to_contain_text("cordoned")
    expect(page.locator("#jobs")).to_contain_text("rollout shop.web")
    expect(page.locator("#events")).to_contain_text("cordon a2 · requested (by admin)")
    expect(page.locator("#tile-redundancy")).to_contain_text("Not redundant")

    button(page, "shop.huge/0 and 2 more").click()
    expect(page.get_by_role("dialog")).to_contain_text(re.compile("Nearest hosts.*lacks"))


def test_a_hosts_loss_and_drain_are_previewed_and_nothing_is_stored(visit, stage):
    stage.apply("shop", {"name": "db", "memory": "1G", "host": "a1"})
    before = command_count(stage)
    [lost] = [a for a in stage.client.plan(without=["a1"])["actions"] if a["host"] != "a1"]
    [move] = stage.client.drain("a1", dry_run=True)["moves"]
    page = visit()
    outcome, rows = page.locator("#host-outcome"), page.locator("#host-rows")

    cell(page, "a1").click()
    expect(rows).to_contain_text("shop.db/0running")
    button(page, "Preview loss").click()
    expect(outcome).to_have_text(
        "1 instance would have nowhere to go. 1 instance would start again elsewhere."
    )
    expect(rows).to_contain_text(f"shop.web/{lost['index']}→ {lost['host']}")
    expect(cell(page, "a1")).to_have_accessible_name(re.compile("lost · 0 instances"))
    expect(cell(page, lost["host"])).to_contain_text("+1")
    expect(page.locator("#map h3")).to_contain_text("memory 17%")  # 8G of the 48G that are left

    button(page, "Preview drain").click()
    expect(outcome).to_contain_text("1 instance could not move. 1 instance would move.")
    expect(rows).to_contain_text(f"shop.web/{move['index']}→ {move['to']}")
    expect(cell(page, "a1")).to_have_accessible_name(re.compile("cordoned · 1 instance"))

    button(page, "Back to live").click()
    expect(cell(page, "a1")).to_have_accessible_name(re.compile("ready · 2 instances"))
    assert command_count(stage) == before


def test_a_rebalance_ends_as_its_preview_showed(visit, stage):
    unbalance(stage)
    page = visit()
    expect(page.locator("#map .host")).to_have_count(6)
    button(page, "Preview rebalance").click()
    expect(page.locator("#rebalance-outcome")).to_contain_text("4 moves would take the score")
    expect(cell(page, "c1", "#before")).to_have_attribute("aria-label", re.compile("0 instances"))
    expect(cell(page, "c1", "#after")).to_contain_text("+2")

    expect(page.locator("#before-profile")).to_contain_text("Reserved memory by host: 38% to 0%")
    expect(page.locator("#after-profile")).to_contain_text("Reserved memory by host: 25% to 25%")

    page.get_by_label("Max moves").fill("3")
    expect(button(page, "Run rebalance")).to_be_disabled()
    page.keyboard.press("Enter")
    expect(page.locator("#rebalance-moves li")).to_have_count(3)
    previewed = page.locator("#after .chips").all_text_contents()
    assert stage.client.jobs() == []

    button(page, "Run rebalance").click()
    expect(page.locator("#jobs")).to_contain_text(re.compile("rebalance.*3/3done"))
    expect(page.get_by_role("dialog")).to_be_hidden()
    expect(page.locator("#map .chips")).to_have_text(previewed)


@pytest.mark.full
def test_a_rebalance_makes_no_move_that_its_preview_did_not_show(visit, stage):
    unbalance(stage)
    page = visit()
    button(page, "Preview rebalance").click()
    expect(page.locator("#rebalance-moves")).to_contain_text("→ c1")

    stage.client.cordon("c1")
    button(page, "Run rebalance").click()
    outcome = page.locator("#rebalance-outcome")
    expect(outcome).to_contain_text(re.compile(r"Nothing was moved: .* to c1 now.*2 moves would"))
    assert stage.client.jobs() == []

    stage.client.uncordon("c1")  # A new search would now use both hosts.
    button(page, "Run rebalance").click()
    expect(page.locator("#jobs")).to_contain_text(re.compile("rebalance.*2/2done"))
    hosts = [row["host"] for row in stage.client.instances()]
    assert (hosts.count("c1"), hosts.count("c2")) == (0, 2)


@pytest.mark.full
def test_a_loss_preview_shows_per_host_and_preempted_instances(visit, stage):
    stage.client.apply({"pools": [{"name": "default", "preempt": True}]})
    stage.apply("shop", {"name": "db", "memory": "13G", "priority": 5})
    stage.apply("shop", {"name": "batch", "instances": 3, "memory": "11G", "priority": -5})
    stage.apply("ops", {"name": "probe", "instances": "per-host"})
    page = visit()
    cell(page, stage.client.instances("db")[0]["host"]).click()
    button(page, "Preview loss").click()
    outcome = page.locator("#host-outcome")
    expect(outcome).to_contain_text("1 instance would not be replaced.")
    expect(outcome).to_contain_text(re.compile(r"shop.batch/\d would stop"))
    expect(page.locator("#host-rows")).to_contain_text(re.compile(r"ops.probe/\dends"))
    new_host = page.locator("#map .host", has_text="shop.db")
    expect(new_host).to_contain_text("\N{MINUS SIGN}1+1")
    expect(new_host).not_to_contain_text("shop.batch")


@pytest.mark.full
def test_a_viewer_previews_but_cannot_run(visit, stage):
    unbalance(stage)
    page = visit(stage.token("viewer"))
    button(page, "Preview rebalance").click()
    expect(page.locator("#rebalance-moves li")).to_have_count(4)
    expect(button(page, "Run rebalance")).to_be_hidden()
    expect(page.locator("#rebalance-note")).to_contain_text("needs an operator")


@pytest.mark.full
def test_a_token_limited_to_an_app_sees_and_is_offered_only_its_own(visit, stage):
    stage.apply("blog", {"name": "posts", "memory": "1G"})
    [posts] = stage.client.instances("posts")
    page = visit(stage.token("operator", "blog"))
    expect(page.locator("#tile-redundancy")).to_contain_text("needs a token with no app limit")

    cell(page, posts["host"]).click()
    button(page, "Preview loss").click()
    expect(page.locator("#host-outcome")).to_have_text(
        "1 instance would start again elsewhere."
        "This counts only blog. Other apps may be affected too."
    )
    expect(button(page, "Preview drain")).to_be_hidden()
    expect(button(page, "Preview rebalance")).to_be_hidden()
    assert "shop" not in page.content()


@pytest.mark.full
def test_the_keyboard_reaches_everything_and_keeps_its_place(visit, stage):
    page = visit()
    press = page.keyboard.press
    for key, name in [("/", None), ("Enter", "a1"), ("ArrowRight", "a2"), ("End", "b2")]:
        press(key)
        expect(cell(page, name) if name else page.get_by_label("Filter")).to_be_focused()

    stage.join(host("b0", zone="b"), host("z1", pool="spare"))
    expect(page.locator("#map .host")).to_have_count(6)
    expect(cell(page, "b2")).to_be_focused()
    expect(page.locator('#map [tabindex="0"]')).to_have_count(1)
    press("ArrowDown")
    expect(cell(page, "z1")).to_be_focused()

    for key in ("Home", "Enter", "Tab", "Tab", "Enter"):
        press(key)
    expect(page.locator("#preview-notice")).to_contain_text("after the loss of a1")
    press("Escape")
    expect(page.locator("#preview-notice")).to_be_hidden()
    press("Escape")
    expect(page.locator("#host")).to_be_hidden()
    expect(cell(page, "a1")).to_be_focused()

    press("/")
    page.keyboard.type("zone=b web")
    expect(page.locator("#map .name")).to_have_text(["b1", "b2"])
    press("Escape")
    expect(page.locator("#map .host")).to_have_count(6)


@pytest.mark.full
def test_picking_a_service_greys_the_others(visit, stage):
    stage.apply("shop", {"name": "db", "memory": "1G", "host": "a1"})
    page = visit()
    colour = button(page, "shop.web").locator(".swatch").evaluate("e => e.style.cssText")
    coloured = page.locator(f'#map .fill[style*="{re.search(r"#[0-9a-f]+", colour)[0]}"]')
    expect(coloured).to_have_count(4)
    button(page, "shop.db").click()
    expect(coloured).to_have_count(0)
    page.keyboard.press("Escape")
    expect(coloured).to_have_count(4)


@pytest.mark.full
def test_the_theme_is_the_systems_until_one_is_chosen(visit, stage):
    page = visit()
    light, dark = "rgb(243, 245, 248)", "rgb(14, 18, 24)"
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    button(page, "Light theme").click()
    page.goto(stage.url)
    expect(page.locator("body")).to_have_css("background-color", light)


@pytest.mark.full
def test_it_says_when_the_agent_or_the_store_is_unreachable_and_recovers(visit, stage, monkeypatch):
    page = visit()
    notices = page.locator("#notices")
    stage.stop_serving()
    expect(notices).to_contain_text("The agent does not answer. This is the cluster as it was at")
    expect(page.locator("#connection")).to_have_text("Not live")
    expect(page.locator("#map .host")).to_have_count(4)
    stage.serve_again()
    expect(notices).to_be_empty()

    def unavailable(**_):
        raise StoreUnavailable("no quorum")

    with monkeypatch.context() as patch:
        patch.setattr(stage.agent.cache, "current", unavailable)
        expect(notices).to_contain_text("The agent cannot read the store.")
    expect(page.locator("#connection")).to_have_text("Live")

    stage.cut_off("a1", "a2", "b1")
    expect(notices).to_contain_text("The brake is on")
    expect(page.locator('#map [data-mark="down"]')).to_have_count(3)
    stage.agent.stop_leading()
    expect(notices).to_contain_text("There is no leader.")


@pytest.mark.full
def test_a_thousand_hosts_are_few_elements_and_one_tab_stop(visit, stage):
    fill_large_cluster(stage)
    page = visit()
    expect(page.locator("#map .host")).to_have_count(1004)
    expect(page.locator("#tile-instances")).to_contain_text("10,004 of 10,004")
    expect(page.locator('#map [tabindex="0"]')).to_have_count(1)
    assert page.locator("#map *").count() < 2100

    page.get_by_label("Filter").fill("host-777")
    expect(page.locator("#map .name")).to_have_text(["host-777"])
    cell(page, "host-777").click()
    button(page, "Preview loss").click()
    expect(page.locator("#host-outcome")).to_contain_text("would start again elsewhere")

    page.goto(f"{stage.url}/#service=big.svc-7")
    expect(page.locator("#instances tbody tr")).to_have_count(100)
    expect(page.locator("#log-gaps")).to_contain_text("804 hosts not asked")
    button(page, "Scale…").click()
    page.get_by_role("spinbutton", name="Instances").fill("102")
    expect(page.locator("#change-outcome")).to_contain_text("2 instances would start.")
