"""Times the dashboard on simulated hosts: python -m tests.dashboard.measure [HOSTS [REPLICAS]]"""

import sys
import time
from contextlib import contextmanager
from itertools import cycle
from tempfile import TemporaryDirectory

from playwright.sync_api import expect

from serviced_sched.cli.launch.process import tune_interpreter
from tests.dashboard.chromium import chromium, link
from tests.dashboard.clusters import fill_large_cluster
from tests.support.stage import Stage

WINDOW = 20  # seconds over which processor time is measured
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


@contextmanager
def timed(what, page):
    start = time.perf_counter()
    yield
    page.evaluate(PAINTED)
    print(f"{what}: {time.perf_counter() - start:.2f} s")


def print_cpu_use(what, page, each_second=lambda: None):
    """Prints the CPU use of this process, which runs the leader."""
    start, spent = time.perf_counter(), time.process_time()
    for _ in range(WINDOW):
        each_second()
        page.wait_for_timeout(1000)
    print(f"{what}: {(time.process_time() - spent) / (time.perf_counter() - start):.1%} of a core")


def measure(stage, page):
    counts = cycle((1, 2))
    stage.apply("small", {"name": "churn", "instances": 2})

    def change():
        stage.client.scale("churn", next(counts))

    print_cpu_use("a change each second, no page", page, change)
    with timed("opening the page", page):
        page.goto(link(stage))
        page.locator("#map .host").first.wait_for()
    expect(page.locator("#tile-score")).to_contain_text("lower is better")
    print_cpu_use("at rest, page open", page)
    print_cpu_use("a change each second, page open", page, change)

    page.locator("#map .host").first.focus()
    with timed("an arrow key", page):
        page.keyboard.press("ArrowDown")
    with timed("redrawing every host", page):
        page.get_by_label("Fill by").select_option("count")
    page.locator("#map .host").first.click()
    for kind in ("loss", "drain"):
        with timed(f"previewing a {kind}", page):
            page.locator(f"#preview-{kind}").click()
            page.locator("#preview-notice", has_text=kind).wait_for()
    with timed("previewing a rebalance", page):
        page.locator("#open-rebalance").click()
        page.locator("#rebalance-outcome", has_text="score").wait_for()
    page.keyboard.press("Escape")
    with timed("opening a service's page", page):
        page.goto(f"{stage.url}/#service=big.svc-0")
        page.locator("#instances tbody tr").first.wait_for()
    print_cpu_use("at rest, a service's page open", page)
    with timed("previewing a restart", page):
        page.locator("#open-restart").click()
        page.locator("#change-outcome", has_text="would").wait_for()


if __name__ == "__main__":
    tune_interpreter()
    expect.set_options(timeout=300_000)
    with TemporaryDirectory() as folder, Stage(folder) as stage, chromium() as browser:
        fill_large_cluster(stage, *map(int, sys.argv[1:]))
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.set_default_timeout(300_000)
        measure(stage, page)
