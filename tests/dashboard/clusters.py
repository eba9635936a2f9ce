"""Example clusters for the dashboard's tests, screenshot and measurements."""

from tests.support.stage import host
from tests.support.waiting import until


def service(name, instances, cpu, memory, **keys):
    return {"name": name, "instances": instances, "cpu": cpu, "memory": memory} | keys


def fill_busy_cluster(stage):
    """Adds two pools, a new host, a rollout under way, and an instance that does not fit."""
    stage.join(*(host(f"{zone}{n}", 16, 32, zone=f"eu-{zone}") for zone in "abc" for n in (1, 2)))
    stage.join(*(host(f"gpu{n}", 32, 64, pool="training") for n in (1, 2, 3)))
    api = service("api", 8, 1.5, "3G", update_config={"monitor": "0s"})
    stage.apply(
        "shop",
        service("db", 3, 2, "8G", spread=["zone"]),
        service("web", 12, 1, "2G", strategy="prefer-separate"),
        api,
        service("cache", 3, 0.5, "6G", spread=["zone"]),
        service("search", 2, 2, "6G"),
    )
    stage.apply("ml", service("embed", 5, 6, "20G", pool="training"))
    stage.apply("ml", service("train", 1, 12, "48G", pool="training"), wait=False)
    # The update replaces three instances, and then waits for a long delay.
    paced = {"image": "app:2", "update_config": {"parallelism": 3, "monitor": "0s", "delay": "1h"}}
    stage.apply("shop", api | paced, wait=False)
    until(lambda: stage.client.services("api")[0]["outdated"] == 5)


def fill_measured_cluster(stage):
    """Adds hosts with real agents, and a service that has output, use and three versions."""
    stage.add_workers(*(host(f"{zone}1", zone=f"eu-{zone}") for zone in "abc"))
    paths = ("/cart 200 12ms", "/items/17 200 8ms", "/checkout 201 143ms", "/items/9 404 3ms")
    output = "Listening on :8080\n" + "".join(f"GET {path}\n" for path in paths)
    quick = {"healthcheck": {"test": "true", "interval": 0.2}, "update_config": {"monitor": "0s"}}
    api = service("api", 3, 0.5, "512M", limits={"memory": "1G"}, **quick)
    for version, keys in enumerate(({}, {}, {"environment": {"WORKERS": "4"}})):
        image = f"shop/api:1.{min(version, 1)}"
        stage.behave(image, cpu=0.31, memory=356 << 20, output=output.encode())
        stage.apply("shop", api | keys | {"image": image})


def fill_large_cluster(stage, hosts=1000, replicas=100, services=100, wait=True):
    """Adds hosts of three sizes in three zones, and services that run on them."""
    stage.join(
        *(host(f"host-{n}", 16 << n % 3, 32 << n % 3, zone="abc"[n // 7 % 3]) for n in range(hosts))
    )
    sizes = [(0.5, "2G"), (1, "3G"), (2, "4G"), (1, "6G"), (0.5, "8G")]
    stage.apply(
        "big", *(service(f"svc-{n}", replicas, *sizes[n % 5]) for n in range(services)), wait=wait
    )
