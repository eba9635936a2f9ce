"""Maintenance, rebalancing and redundancy."""

from collections.abc import Mapping
from typing import Any

from serviced_sched.client.connection import Connection, given, segment


class MovingCalls(Connection):
    def reschedule(
        self,
        service: str,
        index: int,
        *,
        to: str = "",
        dry_run: bool = False,
        job: Mapping[str, Any] | None = None,
    ) -> Any:
        path = f"/v1/services/{segment(service, 'service')}/reschedule"
        body = {"index": index, "to": to, "dry_run": dry_run} | given(job=job)
        return self._call("POST", path, json=body)

    def cordon(self, host: str) -> Any:
        return self._call("POST", f"/v1/hosts/{segment(host, 'host')}/cordon")

    def uncordon(self, host: str) -> Any:
        return self._call("POST", f"/v1/hosts/{segment(host, 'host')}/uncordon")

    def drain(
        self,
        host: str,
        *,
        ignore_soft: bool = False,
        dry_run: bool = False,
        job: Mapping[str, Any] | None = None,
    ) -> Any:
        body = {"ignore_soft": ignore_soft, "dry_run": dry_run} | given(job=job)
        return self._call("POST", f"/v1/hosts/{segment(host, 'host')}/drain", json=body)

    def remove_host(self, host: str, *, force: bool = False, dry_run: bool = False) -> Any:
        body = {"force": force, "dry_run": dry_run}
        return self._call("POST", f"/v1/hosts/{segment(host, 'host')}/remove", json=body)

    def declare_dead(self, host: str, *, dry_run: bool = False) -> Any:
        path = f"/v1/hosts/{segment(host, 'host')}/dead"
        return self._call("POST", path, json={"dry_run": dry_run})

    def brake(self) -> Any:
        return self._call("GET", "/v1/brake")

    def release_brake(self, *, pool: str | None = None, dry_run: bool = False) -> Any:
        return self._call("POST", "/v1/brake/release", json={"dry_run": dry_run} | given(pool=pool))

    def score(self) -> Any:
        return self._call("GET", "/v1/score")

    def rebalance(
        self,
        *,
        max_moves: int | None = None,
        consolidate: bool = False,
        pool: str | None = None,
        dry_run: bool = False,
        job: Mapping[str, Any] | None = None,
    ) -> Any:
        body = {"max_moves": max_moves, "consolidate": consolidate, "pool": pool} | given(job=job)
        return self._call("POST", "/v1/rebalance", json=body | {"dry_run": dry_run}, endless=True)

    def check(self, *, lose: str = "host", time_limit: float | None = None) -> Any:
        params = given(lose=lose, time_limit=time_limit)
        return self._call("GET", "/v1/check", params=params, endless=True)

    def capacity(
        self,
        service: str | None = None,
        *,
        cpu: str | None = None,
        memory: str | None = None,
        pool: str | None = None,
        lose: str | None = None,
    ) -> Any:
        """Of a service, or of a size written as in a definition file."""
        params = given(service=service, cpu=cpu, memory=memory, pool=pool, lose=lose)
        return self._call("GET", "/v1/capacity", params=params, endless=True)
