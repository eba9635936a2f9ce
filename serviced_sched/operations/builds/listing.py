"""Lists the images and files that the cluster keeps."""

from serviced_sched.model import api
from serviced_sched.model.artifacts import Artifact
from serviced_sched.model.service import Service
from serviced_sched.operations.builds.artifacts import kept_versions, users_of
from serviced_sched.operations.operation import ClusterView, query
from serviced_sched.store.records import ARTIFACTS


# A viewer could use the digest of a project's files to check a guess at their content.
@query("operator", per_app=True)
def list_images(cluster: ClusterView, _request: None) -> list[api.ImageRow]:
    def row(artifact: Artifact, versions: list[Service]) -> api.ImageRow:
        return {
            "app": artifact.app,
            "kind": artifact.kind,
            "digest": artifact.digest,
            "size": artifact.size,
            "versions": sorted({f"{s.name} v{s.version}" for s in versions if not s.run}),
            "hosts": [host for host in artifact.hosts if host in live],
            "absent_hosts": [host for host in artifact.hosts if host not in live],
        }

    with cluster.cache.current() as cache:
        artifacts, live = cache.table(ARTIFACTS).values(), cache.agents
        users = users_of(kept_versions(cache.snapshot))
        rows = [row(each, users.get(each.ref, [])) for each in artifacts]
    return sorted(rows, key=lambda row: (row["app"], row["versions"], row["digest"]))
