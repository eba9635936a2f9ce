"""The queries of autoscaled services, against a real Prometheus and against a faulty server."""

import json
import subprocess
import threading
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from serviced_sched.agent.leader.prometheus import QueryFailed, QueryPoller, ask
from serviced_sched.model.errors import BadInput
from serviced_sched.planning.autoscale.load import Answer
from tests.support.programs import free_port, program
from tests.support.traffic import steps_in
from tests.support.waiting import until

WORKER = {"name": "worker", "max_instances": 9}


@contextmanager
def serving(answer):
    """Serves every request on loopback by calling `answer(handler)`, and yields the address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with suppress(ConnectionError):
                answer(self)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def reply(handler, body, status=200, headers="Content-Type: text/plain; version=0.0.4"):
    handler.wfile.write(f"HTTP/1.0 {status} -\r\n{headers}\r\n\r\n{body}".encode())


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    metrics = {"mail": 20, "bills": 25}

    def export(handler):
        reply(handler, "".join(f'queue_length{{queue="{k}"}} {v}\n' for k, v in metrics.items()))

    def is_up():
        with suppress(QueryFailed):
            return ask(f"http://{address}", "1")

    with serving(export) as exporter:
        job = {"job_name": "q", "scrape_interval": "200ms"}
        job["static_configs"] = [{"targets": [exporter]}]
        (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        command = [program("prometheus"), f"--web.listen-address={address}"]
        command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        with subprocess.Popen(command, cwd=folder, env={}) as process:
            try:
                until(is_up)
                yield f"http://{address}", metrics
            finally:
                process.kill()


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("vector(2.5)", 2.5),
        ("3 + 4", 7),
        ("absent_metric", "matches no series"),
        ("vector(0) / 0", "gives nan"),
        ("1 / 0", "gives inf"),
        ("-1", "negative"),
        ('vector(1) or label_replace(vector(2), "a", "b", "", "")', "several series"),
        ("vector(1)[1m:10s]", "gives a matrix"),
        ('"text"', "gives a string"),
        ("sum(", "refused its query: .*parse error"),
        ("vector(1)[1d:1s]", "too large"),
    ],
)
def test_only_one_usable_number_is_an_answer(prometheus, query, expected):
    if isinstance(expected, str):
        with pytest.raises(QueryFailed, match=expected):
            ask(prometheus[0], query)
    else:
        assert ask(prometheus[0], query) == expected


@pytest.mark.full
def test_the_count_follows_a_scraped_metric(sim, prometheus):
    (url, metrics), query = prometheus, "sum(queue_length)"

    def scraped():
        with suppress(QueryFailed):
            return ask(url, query)
        return "nothing"

    def steps_after(seconds):
        until(lambda: scraped() == (sum(metrics.values()) if metrics else "nothing"))
        sim.run(seconds, tick=5)
        return steps_in(event.message for event in sim.events() if event.kind == "autoscale")

    sim.operator.configure({"prometheus-url": f"{url}/"})
    policy = {"query": query, "per_instance": 10, "down_after": "30s"}
    assert sim.apply(WORKER | {"autoscale": policy})["warnings"] == []
    assert steps_after(60) == [(1, 5)]
    metrics.clear()
    assert steps_after(100) == [(1, 5)]
    assert sim.services()["worker"]["autoscale"]["reason"] == "its query matches no series"
    metrics["mail"] = 12
    assert steps_after(100) == [(1, 5), (5, 3), (3, 2)]


SCALAR = {"status": "success", "data": {"resultType": "scalar", "result": [1, "5"]}}


@pytest.mark.parametrize(
    ("body", "status", "problem"),
    [
        (json.dumps(SCALAR | {"warnings": ["a store is down"]}), 200, "a store is down"),
        (json.dumps(SCALAR).replace('"5"', '"five"'), 200, "cannot be read"),
        ("<html>a private page</html>", 502, r"cannot be read \(HTTP 502\)$"),
        ('{"x":' + "[" * 60_000, 200, "cannot be read"),
        ("", 307, r"cannot be read \(HTTP 307\)$"),
    ],
    ids=["partial", "text", "html", "nested", "redirect"],
)
def test_a_faulty_answer_is_no_value(body, status, problem):
    paths = []

    def answer(handler):
        paths.append(handler.path)
        reply(handler, body, status, "Location: /elsewhere")

    with serving(answer) as address, pytest.raises(QueryFailed, match=problem):
        ask(f"http://{address}/prefix", "up")
    assert paths == ["/prefix/api/v1/query"]


def test_an_answer_that_trickles_in_ends_at_the_deadline():
    ended = threading.Event()

    def trickle(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\nSlow: ")
        while not ended.wait(0.02):
            handler.wfile.write(b"a")

    with serving(trickle) as address:
        try:
            with pytest.raises(QueryFailed, match=r"did not answer within 0\.2s"):
                ask(f"http://{address}", "up", deadline=0.2)
        finally:
            ended.set()


def test_a_server_that_is_down_is_named():
    with pytest.raises(QueryFailed, match="cannot reach Prometheus"):
        ask(f"http://127.0.0.1:{free_port()}", "up")


class Manual(Executor):
    def __init__(self):
        self.futures = []

    def submit(self, *_):
        self.futures.append(Future())
        return self.futures[-1]


def test_polling_never_waits_and_has_one_request_open_for_each_service():
    poller = QueryPoller(executor := Manual())
    assert [poller.poll("web", "url", "up", now) for now in (0, 10, 20)] == [None] * 3
    [first] = executor.futures
    first.set_result(7)
    assert [poller.poll("web", "url", "up", now) for now in (21, 40)] == [Answer(0, 7)] * 2
    assert poller.poll("web", "url", "another", 41) is None
    assert [each.cancelled() for each in executor.futures] == [False, True, False]


@pytest.mark.parametrize(
    "url",
    ["localhost:9090", "file:///tmp", "http://", "http://a:x", "http://a/?b", "http://u:pw@a"],
)
def test_the_setting_takes_only_a_plain_address(sim, url):
    with pytest.raises(BadInput, match="prometheus-url: ") as caught:
        sim.operator.configure({"prometheus-url": url})
    assert "pw" not in str(caught.value)
