"""The shop on real nginx, Flask, PostgreSQL and Redis. Each test leaves it running version 1."""

import pytest

from tests.examples.shop import TIMEOUT, ShopOnZooKeeper, ShopUnderUp
from tests.support.testbed import open_testbed
from tests.support.waiting import until

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]


@pytest.fixture(scope="module", params=[ShopUnderUp, ShopOnZooKeeper], ids=["up", "zookeeper"])
def shop(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    with open_testbed(folder) as testbed:
        yield request.param(testbed, folder)


def edit(file, changes):
    text = file.read_text()
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    file.write_text(text)


def test_rows_survive_an_update_and_a_rollback(shop):
    rows = shop.order()
    assert shop.served_versions() == ["1"] * 3
    compose = shop.folder / "compose.yaml"
    original = compose.read_text()
    [first] = shop.docker.running("shop", "db")

    # The database changes too, since only a new container could lose its rows.
    edit(compose, {"{POSTGRES_PASSWORD_FILE:": "{TZ: UTC, POSTGRES_PASSWORD_FILE:"})
    shop.release("2")

    [second] = shop.docker.running("shop", "db")
    assert second.id != first.id
    assert shop.served_versions() == ["2"] * 3
    assert shop.rows() == rows
    rows = shop.order()

    for service in "db", "migrate", "worker", "web":
        shop.wait_for("rollback", service)

    [third] = shop.docker.running("shop", "db")
    assert third.id != second.id
    assert shop.served_versions() == ["1"] * 3
    assert shop.rows() == rows
    shop.order()
    compose.write_text(original)
    shop.release("1")


def test_rows_survive_a_renamed_database(shop):
    rows = shop.order()
    compose = shop.folder / "compose.yaml"
    original = compose.read_text()
    renaming = {
        "\n  db:\n": "\n  postgres:\n",
        "  db: {condition": "  postgres: {condition",
        "db]": "postgres]",
        "x-app: &app\n": "x-app: &app\n  environment: {DB_HOST: postgres}\n",
    }

    edit(compose, renaming)
    shop.release("1", "--prune")

    assert not shop.docker.containers("shop", "db")
    assert shop.rows("postgres") == rows
    rows = shop.order("postgres")

    compose.write_text(original)
    shop.release("1", "--prune")

    assert shop.rows() == rows


def test_rows_survive_a_restart_of_everything(shop):
    rows = shop.order()

    shop.restart_everything()

    assert shop.rows() == rows
    assert shop.served_versions() == ["1"] * 3
    shop.order()


def test_a_broken_release_stops_at_one_replica(shop):
    rows = shop.order()
    before = set(shop.docker.running("shop", "web"))

    failure = shop.release("broken", status=1)

    assert "web" in failure.stderr.splitlines()[-1]
    containers = set(shop.docker.containers("shop", "web"))
    [broken] = containers - before
    assert "missing setting STRIPE_KEY" in shop.docker.output(broken)
    assert len(containers & before) == 2
    assert until(lambda: shop.get("/"), what="an old replica to answer").startswith("1 ")

    shop.release("1")
    assert shop.served_versions() == ["1"] * 3
    assert shop.rows() == rows


def test_a_hung_replica_is_restarted(shop):
    hung, *others = shop.docker.running("shop", "web")

    shop.docker.execute(hung, "touch /tmp/hang")

    def restarted():
        return [each for each in shop.docker.running("shop", "web") if each not in (hung, *others)]

    [fresh] = until(restarted, TIMEOUT, "the hung replica to be restarted")
    assert fresh.index == hung.index
    shop.wait_until_settled()
    assert shop.docker.running("shop", "web") == [fresh, *others]
    assert shop.served_versions() == ["1"] * 3
