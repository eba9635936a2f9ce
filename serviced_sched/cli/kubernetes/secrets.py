"""Creates the chart's Secrets, so that no template holds a random value.

An entry that exists is never replaced, except for a certificate that lacks one of its names.
"""

import time
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping
from secrets import token_hex

from serviced_sched.cli.kubernetes.api import Kubernetes
from serviced_sched.model.errors import Blocked
from serviced_sched.model.value import Value
from serviced_sched.security import certificates
from serviced_sched.security.keyring import new_key

# Chart 0.1.0 had these Secrets in its manifest, and both tools delete what leaves a manifest.
_KEEP = {
    "helm.sh/resource-policy": "keep",
    "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
    "argocd.argoproj.io/compare-options": "IgnoreExtraneous",
}


class WantedSecret(Value, frozen=True):
    entries: tuple[str, ...] = ()  # each holds random text
    hosts: tuple[str, ...] = ()  # if there are any, it has a CA, and a certificate that lists them


class ObjectName(Value, frozen=True):
    api: str
    kind: str
    name: str


class OldObjects(Value, frozen=True):
    """The objects of an earlier chart that the user must delete before an upgrade."""

    version: str
    objects: tuple[ObjectName, ...]
    advice: str


class Plan(Value, frozen=True):
    secrets: dict[str, WantedSecret]
    old: OldObjects


def new_entries(wanted: WantedSecret, found: Mapping[str, bytes], now: float) -> dict[str, str]:
    """Returns the entries to write to a Secret that holds `found`."""
    entries = {name: new_key() for name in wanted.entries if name not in found}
    if not wanted.hosts:
        return entries
    if not found.keys() & {"tls.crt", "tls.key", "ca.crt", "ca.key"}:
        entries["ca.crt"], entries["ca.key"] = certificates.new_standalone_ca(now)
        entries["tls.key"] = certificates.new_private_key()
    elif "ca.key" not in found or certificates.lists_all(found.get("tls.crt", b""), wanted.hosts):
        return entries
    # The key stays, so a server that reads the two files during the change still has a pair.
    ca, ca_key, key = (entries.get(n) or found[n].decode() for n in ("ca.crt", "ca.key", "tls.key"))
    certificate = certificates.issue_standalone_certificate(ca, ca_key, key, wanted.hosts, now)
    return entries | {"tls.crt": certificate}


def carry_out(plan: Plan, kubernetes: Kubernetes, namespace: str) -> Iterator[str]:
    """Yields a line about each Secret. Raises Blocked, and writes nothing, if it must not go on."""
    for each in plan.old.objects:
        found = kubernetes.get(each.api, each.kind, namespace, each.name)
        labels = found["metadata"].get("labels", {}) if found else {}
        if labels.get("app.kubernetes.io/version") == plan.old.version:
            raise Blocked(plan.old.advice)
    for name, wanted in plan.secrets.items():
        written = _complete(kubernetes, namespace, name, wanted)
        yield f"{name}: " + (f"wrote {', '.join(written)}" if written else "kept as it is")


def _complete(kubernetes: Kubernetes, namespace: str, name: str, wanted: WantedSecret) -> list[str]:
    while True:
        secret = kubernetes.get("v1", "Secret", namespace, name) or {"metadata": {}}
        found = {key: b64decode(text) for key, text in secret.get("data", {}).items()}
        entries = new_entries(wanted, found, time.time())
        if not entries and _KEEP.items() <= secret["metadata"].get("annotations", {}).items():
            return []
        metadata = {"name": name, "namespace": namespace, "annotations": _KEEP}
        if version := secret["metadata"].get("resourceVersion"):
            metadata["resourceVersion"] = version
        data = {key: b64encode(text.encode()).decode() for key, text in entries.items()}
        body = {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "data": data}
        # Each write has a new manager. Otherwise it would delete the entries of the write before,
        # and of two Jobs that create a Secret at once, the second would replace the first's keys.
        if kubernetes.apply(body, f"serviced-sched-{token_hex(4)}", force=bool(version)):
            return sorted(entries)
