"""The shop across three hosts, with no rule about placement. Its nginx is never restarted."""

from contextlib import contextmanager

import pytest

from tests.examples.shop import ShopOnThreeHosts
from tests.support.cluster_network import Inside, capture, constant_requests
from tests.support.testbed import open_testbed
from tests.support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    with open_testbed(folder) as testbed:
        yield ShopOnThreeHosts(testbed, folder)


@pytest.fixture(params=["", "deaf-"], ids=["exits-on-sigterm", "ignores-sigterm"])
def version_prefix(request, shop):
    """Runs the first version on every host, and returns the prefix of the versions' names."""
    shop.release(f"{request.param}1")
    assert web_hosts(shop) == ["a", "b", "c"]
    return request.param


def web_hosts(shop):
    return sorted(container.host for container in shop.docker.running("shop", "web"))


def wait_until_only_these_run(shop, replicas):
    until(lambda: len(web_hosts(shop)) == replicas, what="the old replicas to stop")
    assert shop.served_versions(replicas) == [shop.version] * replicas


@contextmanager
def no_request_fails(shop):
    """`/order` also goes from `web` to Redis and PostgreSQL."""
    [proxy] = shop.docker.running("shop", "proxy")
    urls = [f"http://{shop.address}:8080{path}" for path in ("/", "/order")]
    with constant_requests(urls) as outcomes:
        until(lambda: outcomes.total() >= 20, what="the first requests")
        yield
        so_far = outcomes.total()
        until(lambda: outcomes.total() >= so_far + 20, what="the last requests")
    print(dict(outcomes))
    assert outcomes.keys() == {200}, f"{outcomes}\n{shop.docker.output(proxy)}"
    assert shop.docker.running("shop", "proxy") == [proxy]


def test_the_shop_spreads_over_all_hosts_and_publishes_only_the_proxy(shop):
    assert web_hosts(shop) == ["a", "b", "c"]
    published = {(c.service, port) for c in shop.docker.running("shop") for _, port in c.ports}
    assert published == {("proxy", 8080)}
    for host in shop.testbed.hosts.values():
        if host.runs_docker:
            assert "-P FORWARD DROP" in host.run("iptables", "-w", "-S", "FORWARD")
    assert shop.served_versions() == [shop.version] * 3
    assert shop.order()


def test_the_proxy_cannot_reach_redis(shop):
    proxy, redis = Inside(shop, "shop", "proxy"), Inside(shop, "shop", "redis")
    webs = [Inside(shop, "shop", "web", index) for index in range(3)]
    stable = webs[0].run("getent hosts redis").split()[0]
    assert stable != redis.address

    for target in "redis", "redis.shop.serviced.internal", stable, redis.address:
        ping = f"printf 'PING\\r\\nQUIT\\r\\n' | timeout 3 busybox nc {target} 6379 || true"
        assert all("+PONG" in web.run(ping) for web in webs)
        assert "+PONG" not in proxy.run(ping)
    assert proxy.run("getent hosts redis || true") == ""


def test_a_capture_between_hosts_shows_no_clear_text(shop):
    """Each host sees the same words in clear when they are sent outside the cluster network."""
    hosts, proxy = shop.testbed.hosts, Inside(shop, "shop", "proxy")
    api = shop.testbed.entry.url
    for web in (Inside(shop, "shop", "web", index) for index in range(3)):
        with capture(hosts[web.container.host]) as frames:
            proxy.run(f"busybox wget -qO- http://{web.address}:8000/order?a-private-question")
            web.run(f"busybox wget -qO- {api}/readyz?a-public-question")
        assert any(b"a-public-question" in frame for frame in frames)
        for text in b"a-private-question", b"RPUSH", b"select count", b"Werkzeug":
            assert not any(text in frame for frame in frames), text


def test_no_request_fails_during_an_update(shop, version_prefix):
    with no_request_fails(shop):
        shop.release(f"{version_prefix}2")
        wait_until_only_these_run(shop, 3)


def test_no_request_fails_during_a_scale_up_and_a_scale_down(shop, version_prefix):
    with no_request_fails(shop):
        for replicas in 6, 3:
            shop.wait_for("scale", "web", str(replicas))
            wait_until_only_these_run(shop, replicas)


def test_no_request_fails_during_a_drain(shop, version_prefix):
    # The only proxy's port would move with it, and the database stays with its volume.
    host = min(set(web_hosts(shop)) - {shop.host_of("proxy"), shop.host_of("db")})

    with no_request_fails(shop):
        shop.wait_for("drain", host)
        until(lambda: not shop.docker.running("shop", host=host), what="the host to be empty")
        wait_until_only_these_run(shop, 3)

        shop.run("uncordon", host)
        crowded = max(web_hosts(shop), key=web_hosts(shop).count)
        index = shop.docker.running("shop", "web", crowded)[0].index
        shop.wait_for("reschedule", f"web/{index}", "--to", host)
        wait_until_only_these_run(shop, 3)
