"""Packing problems whose optimum is known, because they are made by cutting up whole hosts."""

from itertools import pairwise

from tests.support.builders import G, cluster, host, service


def perfect_packing(draw, fewest, hosts, per_host=3, named=1):
    """Returns pending services that fill `fewest` hosts exactly, in every resource."""
    names = [f"r{n}" for n in range(named)]

    def cut():
        return [
            b - a for a, b in pairwise([0, *sorted(draw.sample(range(1, 100), per_host - 1)), 100])
        ]

    sizes = [
        size for _ in range(fewest) for size in zip(*(cut() for _ in range(2 + named)), strict=True)
    ]
    draw.shuffle(sizes)
    services = [
        service(
            f"s{n}",
            cpu=cpu * 1000,
            memory=memory * G,
            resources=dict(zip(names, rest, strict=True)),
        )
        for n, (cpu, memory, *rest) in enumerate(sizes)
    ]
    size = {"cpu": 100_000, "memory": 100 * G, "resources": dict.fromkeys(names, 100)}
    return cluster([host(f"h{n:02}", **size) for n in range(hosts)], services)
