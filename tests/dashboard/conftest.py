import pytest
from playwright.sync_api import expect

from serviced_sched.api.dashboard import assessment, overview
from tests.dashboard.chromium import chromium, link
from tests.support.stage import TOKEN, Stage, host

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")  # Playwright holds this thread's event loop while it lives
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def stage(tmp_path):
    """Four hosts in two zones, each with one instance of shop.web."""
    hosts = [host(f"{zone}{number}", zone=zone) for zone in "ab" for number in (1, 2)]
    with Stage(tmp_path, hosts) as stage:
        stage.apply("shop", {"name": "web", "instances": 4, "memory": "2G", "cpu": 1})
        yield stage


@pytest.fixture
def no_cpu_budget(monkeypatch):
    """Turns off the overview's pauses, which are long on a busy machine. Other tests cover them."""
    monkeypatch.setattr(overview, "OVERVIEW_SHARE", 1.0)
    monkeypatch.setattr(assessment, "ASSESSMENT_SHARE", 1.0)
    monkeypatch.setattr(assessment, "QUIET_SECONDS", 0.0)


@pytest.fixture
def page(browser, no_cpu_budget, stage):
    """Any test fails if its page throws, breaks its own policy, or calls anyone but the agent."""
    with browser.new_context(viewport={"width": 1400, "height": 900}) as context:
        page, faults, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda m: "Security Policy" in m.text and faults.append(m.text))
        page.on("request", lambda request: urls.append(request.url))
        yield page
        assert faults == []
        assert [url for url in urls if not url.startswith(f"{stage.url}/")] == []
        assert context.cookies() == []


@pytest.fixture
def visit(page, stage):
    def visit(token=TOKEN):
        page.goto(link(stage, token))
        expect(page.locator("#connection")).to_have_text("Live")
        return page

    return visit
