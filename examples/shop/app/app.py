"""The shop's three programs: `python3 app.py web`, `worker` or `migrate`."""

import os
import signal
import socket
import sys
import time
from contextlib import closing
from pathlib import Path

import psycopg2
import redis
from flask import Flask

VERSION = Path("/app/VERSION").read_text().strip()
QUEUE = "orders"

app = Flask("shop")


def query(statement):
    """Run one statement in a transaction of its own. Returns its first value, if it has one."""
    connection = psycopg2.connect(
        host=os.environ.get("DB_HOST", "db"),
        user="shop",
        password=Path("/run/secrets/db_password").read_text().strip(),
        dbname="shop",
        connect_timeout=3,
    )
    with closing(connection), connection, connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


@app.before_request
def hang_on_demand():
    if Path("/tmp/hang").exists():
        time.sleep(600)


@app.get("/")
def identify():
    return f"{VERSION} {socket.gethostname()}\n"


@app.get("/healthz")
def check_health():
    return "ok"


@app.get("/order")
def order():
    """Queue an order, and count those that the worker has stored."""
    redis.Redis(host="redis").rpush(QUEUE, "1")
    return f"{query('select count(*) from orders')}\n"


def web():
    if VERSION == "broken":
        raise RuntimeError("missing setting STRIPE_KEY")
    app.run("0.0.0.0", 8000)


def worker():
    # Without a timeout, it would wait for ever on a Redis whose host has lost power.
    queue = redis.Redis(host="redis", socket_timeout=15)
    print("worker", VERSION, flush=True)
    while True:
        if queue.blpop(QUEUE, 5):
            query("insert into orders default values")


def migrate():
    query("create table if not exists orders (id serial, at timestamptz default now())")
    print("migrated", VERSION)


if __name__ == "__main__":
    # A container's first process ignores SIGTERM unless it has a handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    {"web": web, "worker": worker, "migrate": migrate}[sys.argv[1]]()
