# docs/kubernetes.md explains the choices. Unknown keys are refused.

fullnameOverride: ""
clusterDomain: cluster.local
# The family of the pods' primary addresses: IPv4 or IPv6.
ipFamily: IPv4

# Required. No image is published: build the Dockerfile, push it, and name it here.
image:
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# For schedulers and workers alike.
agent:
  root: /serviced-sched
  sessionTimeoutSeconds: 10
  logFormat: text
  logLevel: info

rbac:
  # Lets a Job create the Secrets that are missing, and the schedulers read their outside Service.
  # If this is false, name Secrets of your own, and set workers.external.addresses.
  create: true

auth:
  # A Secret of your own, and the keys of its entries. The chart generates each that is not named.
  existingSecret:
    name: ""
    tokenKey: token
    # A token that gives access only to /metrics.
    metricsTokenKey: ""
    # The key that encrypts services' secrets, and the key of the cluster's CA.
    secretKeyKey: ""
    # The two passwords to ZooKeeper. Only schedulers get them.
    schedulerPasswordKey: ""
    workerPasswordKey: ""

# The certificate that the API shows to people and programs. Agents use the cluster's own CA.
tls:
  # A Secret with tls.crt, tls.key and ca.crt, as cert-manager makes. Default: a generated one.
  secret: ""
  # More names and IP addresses for the generated certificate.
  extraHosts: []

scheduler:
  replicas: 2
  # soft prefers separate nodes, and hard requires them.
  antiAffinity: soft
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  # The images and files that `apply` sends. Each scheduler keeps all of them.
  persistence:
    enabled: true
    size: 20Gi
    storageClass: ""
  extraEnv: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  topologySpreadConstraints: []
  priorityClassName: ""

# The API.
service:
  type: ClusterIP
  port: 4980
  annotations: {}

workers:
  # external:   agents that you run on Docker hosts outside Kubernetes.
  # dind:       pods that each have a privileged Docker daemon of their own.
  # hostSocket: an agent on each labelled node, which uses the node's Docker daemon.
  mode: external
  # Where external hosts, or hostSocket's nodes, may connect from, like [10.1.0.0/16].
  # Default: anywhere, or the private ranges for a load balancer.
  networks: []

  external:
    # Where external hosts reach the schedulers, like [sched.example.com:4980]. Join tokens name
    # these. Default: the load balancer's address, or each scheduler's node with the node port.
    addresses: []
    # The Service for that.
    service:
      # NodePort, LoadBalancer, or None if you provide a way yourself.
      type: NodePort
      # 0 lets Kubernetes choose.
      nodePort: 0
      annotations: {}

  dind:
    replicas: 2
    # Each worker's capacity, which the daemon's container also requests from Kubernetes.
    cores: 2
    memory: 4Gi
    image:
      repository: docker
      tag: 29-dind
      digest: ""
      pullPolicy: IfNotPresent
    # At most the pod network's MTU, or large packets are lost.
    mtu: 1400
    extraArgs: []
    # A Service in front of the workers, for services' ingress ports.
    service:
      # Like [{port: 80}, {port: 53, protocol: UDP}]. With none, there is no such Service.
      ports: []
      type: ClusterIP
      annotations: {}
    # Images and named volumes.
    persistence:
      enabled: true
      size: 20Gi
      storageClass: ""

  hostSocket:
    path: /var/run/docker.sock
    # Required: what `stat -c %g /var/run/docker.sock` prints on the nodes.
    group: ""
    # Only nodes that have this label, with the value "true", run a worker.
    nodeLabel: serviced-sched/worker
    # The agent's port on the node.
    port: 4980

  # The rest is for dind and hostSocket.
  # How containers on different workers reach each other. A privileged sidecar runs it.
  clusterNetwork:
    # wireguard; vxlan, which is not encrypted; or local, for no cluster network and no sidecar.
    kind: wireguard
    # WireGuard's UDP port. VXLAN uses the next one, and the containers' DNS the one after that.
    port: 4981
    # The containers' MTU. 0 means 80 less than dind.mtu, or than the node's own MTU, up to 1500.
    mtu: 0
    # The sidecar's resources.
    resources:
      requests: {cpu: 50m, memory: 128Mi}
      limits: {memory: 1Gi}
  pool: default
  labels: {}
  # What each worker offers to services that have `resources`, like {licences: 4}.
  namedResources: {}
  # Reserved for the host, and not available to services.
  # Default: 0.1 cores, and 256M for dind or a tenth of a node, up to 2G.
  reserveCpu: ""
  reserveMemory: ""
  # A kubernetes.io/dockerconfigjson Secret, for pulling the services' images.
  registrySecret: ""
  # The resources of the agent's own container.
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}
  extraEnv: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""

zookeeper:
  # If this is false, set externalServers.
  enabled: true
  # Like [zk1:2181, zk2:2181, zk3:2181].
  externalServers: []
  # Schedulers present passwords, and close the cluster's znodes to all others. It cannot be undone
  # here. Only an ensemble of your own can do without.
  authentication: true
  # Accepts an ensemble of your own without TLS, or without passwords.
  insecure: false
  tls:
    # A Secret with the members' tls.crt, tls.key and ca.crt. Default: a generated one.
    # For an ensemble of your own it turns TLS on, and needs only ca.crt.
    secret: ""
    # The schedulers' client certificate. Default: that of the bundled members.
    clientSecret: ""
  # 1, 3, 5 or 7. Fixed once installed.
  replicas: 3
  antiAffinity: soft
  image:
    repository: zookeeper
    tag: 3.8.7
    digest: ""
    pullPolicy: IfNotPresent
  # Keep it well below the memory limit.
  heapMegabytes: 512
  persistence:
    enabled: true
    size: 8Gi
    storageClass: ""
  resources:
    requests: {cpu: 100m, memory: 512Mi}
    limits: {memory: 1Gi}
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  topologySpreadConstraints: []
  priorityClassName: ""

# Applied after each install, upgrade and rollback.
definitions:
  # Definition files by name. A string is passed on byte for byte, and a map as Helm read it.
  #   shop: |
  #     app: shop
  #     services:
  #       - {name: web, image: "nginx:1.27", instances: 2, ports: [80]}
  files: {}
  # Also remove the services that these files' apps no longer define.
  prune: false
  # Fail the release unless every instance becomes ready.
  wait: false
  # Time for the API to answer, and for `wait`. Keep it below Helm's --timeout.
  timeoutSeconds: 240

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

networkPolicy:
  # Admits only this release's schedulers to the bundled ZooKeeper.
  enabled: true
  # NetworkPolicy peers that may call the API, besides this release's pods. Empty admits all.
  apiFrom: []
  # NetworkPolicy peers that may reach the ports that dind workers publish. Empty admits all.
  publishedFrom: []

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
