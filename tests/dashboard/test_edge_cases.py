"""The page on clusters that are empty, changing or awkwardly named."""

import re

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from tests.dashboard.chromium import link
from tests.dashboard.locators import button, cell
from tests.support.stage import Stage, host
from tests.support.waiting import until

pytestmark = pytest.mark.full

# Finds the text that overflows its card.
OVERFLOWING = """() =>
[...document.querySelectorAll(".card :is(span, p, h2, h3, b)")].filter((e) => {
    const [own, card] = [e, e.closest(".card")].map((each) => each.getBoundingClientRect());
    return own.right > card.right && !e.closest(".chip, #readout");
}).map((e) => e.textContent)"""
TRUNCATED = "names => names.filter((e) => e.scrollWidth > e.clientWidth).map((e) => e.textContent)"


def test_an_empty_cluster_is_not_called_redundant(browser, no_cpu_budget, tmp_path):
    with Stage(tmp_path) as stage, browser.new_page() as page:
        page.goto(link(stage))
        expect(page.locator("#tile-redundancy")).to_have_text("—nothing is placed yet")
        expect(page.locator("#readout")).to_be_empty()


def test_a_preview_says_when_the_cluster_has_changed(visit, stage):
    page = visit()
    cell(page, "a1").click()
    button(page, "Preview loss").click()
    expect(page.locator("#preview-notice")).to_contain_text("Nothing has been changed")

    stage.join(host("c1", zone="c"))
    expect(page.locator("#preview-notice")).to_contain_text("The real cluster has changed since")
    button(page, "Preview again").click()
    expect(cell(page, "c1")).to_contain_text("+1")
    expect(page.locator("#preview-notice")).to_contain_text("Nothing has been changed")


def test_previews_are_drawn_on_the_cluster_that_they_were_planned_for(page, visit, stage):
    stage.apply("shop", {"name": "api", "instances": 8, "memory": "2G", "cpu": 1})
    # The page then never polls by itself.
    page.add_init_script("{ const s = setTimeout; setTimeout = (f, t) => t || s(f); }")
    visit()
    stage.join(host("c1", zone="c"))
    button(page, "Preview rebalance").click()
    expect(cell(page, "c1", "#after")).to_contain_text("+2")
    expect(page.locator("#rebalance-note")).to_be_empty()
    page.keyboard.press("Escape")

    stage.join(host("c2", zone="c"))
    cell(page, "a1").click()
    button(page, "Preview drain").click()
    expect(cell(page, "c2")).to_contain_text("+")


def test_a_short_host_is_marked_and_says_why(visit, stage):
    stage.join(replace(host("c1", zone="c"), pressure={"disk": "1M of 9G was free at /x"}))
    page = visit()
    expect(cell(page, "c1")).to_have_attribute("data-mark", "closed")
    cell(page, "c1").click()
    expect(page.locator("#host-facts")).to_contain_text("Short of disk, so it gets no new work: 1M")


def test_a_drain_does_not_bring_a_host_back(visit, stage):
    page = visit()
    cell(page, "a1").focus()
    stage.cut_off("a1")
    expect(page.locator("#readout")).to_contain_text("a1 · unreachable")
    page.keyboard.press("Enter")
    button(page, "Preview drain").click()
    expect(page.locator("#preview-notice")).to_be_visible()
    expect(cell(page, "a1")).to_have_attribute("data-mark", "down")


def test_an_open_host_follows_its_instances_and_recovers_from_a_failed_request(page, visit, stage):
    stage.apply("shop", {"name": "crash", "image": "broken", "host": "a1"}, wait=False)
    until(lambda: stage.client.instances(state="restarting"))
    visit()
    expect(page.locator("#tile-redundancy")).to_contain_text("Not redundant")
    page.route("**/v1/instances?*", lambda route: route.abort(), times=2)
    cell(page, "a1").click()
    expect(page.locator("#host-rows")).to_contain_text("exited with status 1")

    assignments = stage.agent.cache.fresh_snapshot().reports["a1"].assignments
    stage.report(
        "a1", assignments={n: replace(c, message="out of memory") for n, c in assignments.items()}
    )
    expect(page.locator("#host-rows")).to_contain_text("out of memory")


def test_the_filter_takes_a_pool_or_a_zone_by_its_whole_name(visit, stage):
    stage.join(host("x1", zone="ab"), host("x2", pool="default2", zone="north"))
    page = visit()
    for words, names in {
        "zone=a": ["a1", "a2"],
        "zone=nor": ["x2"],
        "north": ["x2"],
        "pool=default x": ["x1"],
        "pool": [],
    }.items():
        page.get_by_label("Filter").fill(words)
        expect(page.locator("#map .name")).to_have_text(names)


@pytest.mark.parametrize("width", [360, 1400])
def test_long_text_stays_in_its_place(page, visit, stage, width):
    stage.complaint, pool = "x" * 2000, "p" * 60
    stage.join(*(host(letter * 60, pool=pool, zone="z" * 60) for letter in "gh"))
    crash = {"name": "s" * 40, "image": "broken", "pool": pool, "host": "h" * 60}
    stage.apply("a" * 40, {"name": "t" * 40, "pool": pool})
    stage.apply("a" * 40, crash, wait=False)
    [moving] = stage.client.instances("t" * 40)
    page.set_viewport_size({"width": width, "height": 800})
    visit()
    expect(page.locator("#tile-redundancy")).to_contain_text("h" * 60)
    cell(page, moving["host"]).click()
    button(page, "Preview loss").click()
    expect(page.locator("#host-rows")).to_contain_text("→")
    expect(page.locator("#preview-notice")).to_be_in_viewport()

    assert page.evaluate(OVERFLOWING) == []
    assert page.evaluate("document.documentElement.scrollWidth") == width
    failing = page.locator("#services button", has_text=re.compile("failing.*xxx"))
    assert failing.bounding_box()["height"] < 220


def test_bars_keep_their_names_beside_what_they_gain_and_lose(visit, stage):
    stage.apply("shop", {"name": "api", "instances": 8, "memory": "2G", "cpu": 1})
    stage.join(*(host(f"prod-worker-{n}", zone="c") for n in range(4)))
    page = visit()
    button(page, "Preview rebalance").click()
    expect(page.locator("#after[data-size=bars]")).to_contain_text("+1")
    assert page.locator("#after .name").evaluate_all(TRUNCATED) == []


def test_the_tile_says_why_redundancy_is_not_proved(stage, visit):
    page = visit()
    tile = page.locator("#tile-redundancy")
    stage.apply("shop", {"name": "db", "limits": {"memory": "7G"}})
    expect(tile).to_contain_text("Not provedno memory is reserved for 1 instance")
    stage.client.apply({"services": [], "pools": [{"name": "default", "redundancy": "zone"}]})
    expect(tile).to_contain_text("Not redundantcannot lose zone a")
    stage.client.command("hold", "web")
    expect(tile).to_contain_text("any of 4 critical hosts")
    cell(page, "a1").click()
    expect(page.get_by_text("would wait for an operator (held)")).to_be_visible()
