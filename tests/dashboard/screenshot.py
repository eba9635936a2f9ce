"""Remakes the README's picture: python -m tests.dashboard.screenshot"""

from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import expect

from tests.dashboard.chromium import chromium, link
from tests.dashboard.clusters import fill_busy_cluster
from tests.support.stage import Stage

PICTURE = Path(__file__).parents[2] / "docs" / "images" / "dashboard.png"

if __name__ == "__main__":
    with TemporaryDirectory() as folder, Stage(folder) as stage, chromium() as browser:
        fill_busy_cluster(stage)
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.goto(link(stage))
        expect(page.locator("#tile-score")).to_contain_text("lower is better", timeout=30_000)
        page.screenshot(path=PICTURE, full_page=True)
