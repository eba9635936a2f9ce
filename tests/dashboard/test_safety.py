"""What users' text, and another site, can and cannot do in a signed-in browser."""

import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import Error, expect

from tests.dashboard.chromium import WITHOUT_NETLINK
from tests.support.awkward import AWKWARD, SHOWN
from tests.support.stage import host

MARKUP = "<img src=x onerror=alert(1)></ul>&amp;\"'"
# All that a page can send without the token: a simple request, a preflighted one, and a form.
TRY_TO_CORDON = """async (url) => {
    const outcome = (request) => request.then((response) => response.type, () => "blocked");
    const post = { method: "POST", credentials: "include", body: "{}" };
    await outcome(fetch(url, { ...post, mode: "no-cors" }));
    return outcome(fetch(url, { ...post, headers: { Authorization: "Bearer guess" } }));
}"""


@pytest.fixture
def other_site(stage):
    page = (
        f'<form method="post" action="{stage.url}/v1/hosts/a1/cordon"><button>Go</button></form>'
        f'<iframe src="{stage.url}/"></iframe>'
    )

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(page.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://localhost:{server.server_port}/"
        server.shutdown()


def test_users_text_is_shown_as_text(visit, stage):
    stage.complaint = MARKUP + AWKWARD
    stage.join(host("odd", zone=MARKUP + AWKWARD))
    stage.apply("shop", {"name": "crash", "image": "broken", "host": "odd"}, wait=False)
    stage.client.command("restart", "web", job={"reason": MARKUP, "after": []})
    page = visit()

    page.locator('#map [data-key="odd"]').click()
    for panel in ("#map", "#services", "#host-facts", "#host-rows"):
        expect(page.locator(panel)).to_contain_text(MARKUP + SHOWN[: SHOWN.index("`")])
    expect(page.locator("#jobs")).to_contain_text(MARKUP)
    expect(page.locator("main img")).to_have_count(0)
    assert "\u202e" not in page.locator("main").inner_text()
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>text</b>'")


def test_another_site_can_neither_write_nor_frame_the_page(visit, stage, other_site):
    other = visit().context.new_page()
    other.goto(other_site)
    expect(other.frame_locator("iframe").locator("#sign-in")).to_have_count(0)
    assert other.frames[1].url != f"{stage.url}/"

    assert other.evaluate(TRY_TO_CORDON, f"{stage.url}/v1/hosts/a1/cordon") == "blocked"
    with other.expect_response("**/cordon") as answer:
        other.get_by_role("button").click()
    assert answer.value.status == 401
    assert not any(row["cordoned"] for row in stage.client.hosts())


def test_the_tests_browser_cannot_detect_network_changes():
    code = "from socket import *; socket(); print('TCP'); socket(AF_NETLINK, SOCK_RAW)"
    command = [*WITHOUT_NETLINK, sys.executable, "-ISc", code]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.stdout == "TCP\n"
    assert "PermissionError" in result.stderr
