apiVersion: v2
name: serviced-sched
description: A container scheduler for Docker hosts that previews and explains its decisions
type: application
version: 0.2.0
appVersion: "0.2.0"
# The Docker-in-Docker daemon is a native sidecar.
kubeVersion: ">=1.29.0-0"
keywords: [scheduler, docker, zookeeper]
