"""The apps that the API scenario deploys. Together they use most keys of a definition file."""

QUICK = {"monitor": 0}

WEB = {
    "name": "web",
    "image": "web:1",
    "command": "serve --id @{index+1}",
    "templated": True,
    "instances": 3,
    "cpu": "250m",
    "memory": "256M",
    "strategy": "prefer-separate",
    "requires": "zone in [a, b*]",
    "ports": ["8088:80", {"target": 53, "protocol": "udp"}],
    "networks": ["front", "back", "proxy"],
    "environment": {"MODE": "live"},
    "labels": {
        "traefik.enable": "true",
        "traefik.http.routers.web.rule": "Host(`shop.example`)",
        "traefik.http.services.web.loadbalancer.server.port": "80",
    },
    "configs": [{"target": "/etc/web", "content": "text", "mode": "0600"}],
    "secrets": ["password"],
    "healthcheck": {"test": ["CMD", "ok"], "interval": "5s", "retries": 2},
    "limits": {"memory": "1G", "pids": 100},
    "depends_on": ["db"],
    "tags": ["front"],
    "spread": [{"label": "zone", "max_skew": 2}],
    "anti_affinity": [{"tag": "front", "soft": True}],
    "update_config": QUICK | {"parallelism": 1, "failure_action": "rollback", "deadline": 10},
    "min_available": "50%",
}
DB = {
    "name": "db",
    "image": "db:1",
    "memory": "2G",
    "priority": 5,
    "standby": True,
    "networks": {"back": {"aliases": ["db.internal"]}},
    "volumes": [{"source": "data", "target": "/data", "size": "10G", "requires": "tier = fast"}],
}
API = {
    "name": "api",
    "image": "api:1",
    "instances": 4,
    "cpu": 0.5,
    "memory": "1G",
    "strategy": "pack",
    "networks": ["back"],
    "imports": ["db:5432"],
    "ports": [{"target": 80, "published": 8090, "mode": "ingress"}],
    "update_config": QUICK,
}
CACHE = {"name": "cache", "image": "cache:1", "memory": "1G", "volumes": ["cache:/cache"]}
MIGRATE = {"name": "migrate", "image": "migrate:1", "memory": "64M", "one_shot": True}

SHOP = {
    "app": "shop",
    "networks": {"front": {}, "back": {"internal": True}, "proxy": {"name": "proxy"}},
    "services": [WEB, DB, API, CACHE, MIGRATE],
}
INFRASTRUCTURE = {
    "pools": [
        {"name": "default", "grace": "20s", "overcommit": {"cpu": 2}, "make_room": True},
        {"name": "safe", "redundancy": "host", "strategy": "pack", "labels": {"tier": "gold"}},
    ],
    "datastores": [
        {"name": "nfs", "path": "/nfs", "size": "1T", "shared": True, "labels": {"tier": "fast"}}
    ],
}
ML = {
    "app": "ml",
    "services": [
        {
            "name": "train",
            "image": "train:1",
            "instances": 2,
            "cpu": 1.5,
            "memory": "2G",
            "gang": True,
            "strategy": "rank",
            "strategy_options": {"by": "free_memory / 1G - 2 * instances"},
            "devices": [{"kind": "gpu", "share": 0.5, "models": ["T4"]}],
            "volumes": ["models:/models", "/srv:/srv:ro"],
        },
        {"name": "huge", "image": "huge:1", "instances": 2, "memory": "20G"},
        {"name": "report", "image": "report:1", "memory": "1G", "depends_on": ["huge"]},
    ],
}
OPS = {
    "app": "ops",
    "services": [
        {"name": "probe", "image": "probe:1", "instances": "per-host", "cpu": 0.1},
        {"name": "crash", "image": "crash:1", "memory": "64M"},
        {"name": "private", "image": "private:1", "memory": "64M"},
        {"name": "ledger", "image": "ledger:1", "instances": 3, "memory": "6G", "pool": "safe"},
        {"name": "manual", "command": ["sleep", "1"], "launch": "manual"},
    ],
}


def shop_with(*services):
    return SHOP | {"services": list(services)}


def too_large_for_one_commit():
    def service(name):
        configs = [{"target": f"/etc/{n}", "content": name * 60_000} for n in range(6)]
        return {"name": name, "image": "bulk:1", "instances": 0, "configs": configs}

    return {"app": "bulk", "services": [service(name) for name in "xyz"]}
