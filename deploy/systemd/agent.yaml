# The serviced-sched agent's settings: /etc/serviced-sched/agent.yaml.
#
# Fill in `zookeeper` and `listen`, and either TLS and passwords or `insecure`. Then run
# `serviced-sched doctor`, and (re)start the agent. A restart leaves instances running. To use another
# setting, remove the # before it. Flags and SERVICED_SCHED_* variables override this file.

# Every member of the ensemble, like zk1:2181,zk2:2181,zk3:2181.
zookeeper:

# This host's address on the cluster's network, like 10.0.0.5:4980. Left empty it is
# 127.0.0.1:4980, which works only for a single machine.
listen:

# The administrator's token, the same on every scheduler. Remove this line on a worker-only host.
token-file: /etc/serviced-sched/token

# The key that encrypts services' secrets, the same on every host. `serviced-sched secret keygen`
# makes one. Without it, no secret can be stored or used here.
#secret-key-file: /etc/serviced-sched/secret-key

# The unit's StateDirectory.
data-dir: /var/lib/serviced-sched

# The agent remembers its cluster. To have it create or join another, give the id of the one to leave.
#leave-cluster: 74ec5280e45c

# --- TLS and passwords. Beyond loopback, the agent needs either these or `insecure`.

# Allows plain HTTP and an open ZooKeeper. Anyone who reaches that ZooKeeper is root on every worker.
#insecure: false

# The API's certificate, for the name or address that this host advertises, and its key.
#tls-cert-file: /etc/serviced-sched/tls.crt
#tls-key-file: /etc/serviced-sched/tls.key

# The CA of the other agents' certificates. Default: the system's CAs.
#ca-file: /etc/serviced-sched/ca.crt

# The CA of ZooKeeper's certificates. With it, `zookeeper` must list the members' TLS ports.
#zookeeper-ca-file: /etc/serviced-sched/ca.crt

# A client certificate, if ZooKeeper wants one.
#zookeeper-cert-file: /etc/serviced-sched/tls.crt
#zookeeper-key-file: /etc/serviced-sched/tls.key

# Every host has the first password, and only schedulers the second. `openssl rand -hex 24` makes one.
#zookeeper-worker-password-file: /etc/serviced-sched/worker-password
#zookeeper-scheduler-password-file: /etc/serviced-sched/scheduler-password

# --- In the cluster

# The agent's name, unique in the cluster. Do not change it, since the agent finds its containers
# by this name. Default: the host name.
#name: a1

# Two or three hosts should be schedulers, and the rest just `worker`. Default: both.
#role: [scheduler, worker]

# Where other agents and `ps` find this host. Default: from `listen`, or the host name.
#advertise: a1.example.com

# The znode that the cluster lives under, the same on every host.
#root: /serviced-sched

# How long a silent agent counts as live, and so about how long a failover takes.
#session-timeout: 10s

# --- The cluster network, on which containers reach each other across hosts

# wireguard; vxlan, which is not encrypted, for a trusted network; or local, for none. It is
# local by default on a host that advertises only loopback.
#network: wireguard

# WireGuard's UDP port, which the other workers must reach. VXLAN uses the next one, and the
# containers' DNS, on this host alone, the one after that.
#network-port: 4981

# The containers' MTU. `serviced-sched doctor` says if the path to another host needs a smaller one.
# Default: this host's own, up to 1500, less 80.
#network-mtu: 1420

# Set it if you run `serviced-sched network serve` yourself. The agent then starts no daemon.
#network-sidecar: false

# --- What this host offers

#pool: default

# Default: none.
#label: {zone: a, disk: ssd}

# GPUs and other devices that services can request. Give `path` for a device file. Default: none.
#device: [{kind: gpu, model: T4, count: 2}, {kind: fpga, path: /dev/fpga0}]

# Named resources that services can reserve, as whole numbers. Default: none.
#resource: {licences: 4, bandwidth: 1000}

# A burst host is used only by services that allow it, when no other host has room.
#burst: false

# Add `process` to run services that have no image, as the agent's user and with no isolation.
#runtime: [docker]

# The address that published ports are bound to. Default: all.
#publish: 10.0.0.5

# Whether the agent answers its containers' DNS, so that they find services on other hosts.
#dns: true

# Also answer DNS there, for clients outside Docker. Default: nowhere.
#dns-listen: 10.0.0.5:5353

# The DNS servers for all other names. Default: those in /etc/resolv.conf.
#dns-upstream: [10.0.0.2]

# This host's total CPU and memory. Default: measured.
#cores: 8
#memory: 32G

# Reserved for the host, and not available to services.
# Default: 0.1 cores and a tenth of memory, up to 2G; 0 if the total is given.
#reserve-cpu: 0.5
#reserve-memory: 2G

# With less free than this, the host gets no new work. 0 turns the check off.
# Default: a tenth of memory and a twentieth of a disk, but little over 1G on a large host.
#min-free-memory: 2G
#min-free-disk: 10G

# --- Monitoring

# A token that gives access to /metrics and nothing else. Default: none.
#metrics-token-file: /etc/serviced-sched/metrics-token

# text or json.
#log-format: text

# The room for removed containers' output, which `logs --previous` shows. 0 keeps none.
#kept-logs: 200M

# debug, info, warning or error.
#log-level: info
