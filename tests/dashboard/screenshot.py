"""Remakes the manual's pictures: python -m tests.dashboard.screenshot"""

from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import expect

from tests.dashboard.chromium import chromium, link
from tests.dashboard.clusters import fill_busy_cluster, fill_measured_cluster
from tests.support.stage import Stage

IMAGES = Path(__file__).parents[2] / "docs" / "images"

if __name__ == "__main__":
    with TemporaryDirectory() as folder, Stage(folder) as stage, chromium() as browser:
        fill_busy_cluster(stage)
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.goto(link(stage))
        expect(page.locator("#tile-score")).to_contain_text("lower is better", timeout=30_000)
        page.screenshot(path=IMAGES / "dashboard.png", full_page=True)
    with TemporaryDirectory() as folder, Stage(folder) as stage, chromium() as browser:
        fill_measured_cluster(stage)
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.goto(f"{link(stage)}&service=shop.api")
        expect(page.locator("#tile-service-cpu")).to_contain_text("0.93", timeout=30_000)
        expect(page.locator("#log")).to_contain_text("Listening")
        page.screenshot(path=IMAGES / "service.png", full_page=True)
