"""Finds where hosts outside Kubernetes reach a Service."""

from collections.abc import Mapping
from typing import Any


def outside_addresses(service: Mapping[str, Any], node: str) -> list[str]:
    """Returns HOST:PORT texts. There are none while a load balancer is being made."""
    [port] = service["spec"]["ports"]
    if service["spec"]["type"] == "NodePort":
        hosts, number = [node], port["nodePort"]
    else:
        entries = service.get("status", {}).get("loadBalancer", {}).get("ingress", ())
        hosts, number = [entry.get("hostname") or entry["ip"] for entry in entries], port["port"]
    return [f"[{host}]:{number}" if ":" in host else f"{host}:{number}" for host in hosts]
