# A valid snapshot that uses most keys. The fuzz tests mutate it.
app: shop
time: 1767225600
x-small: &small {cpu: 250m, memory: 256M}
services:
  - name: web
    <<: *small
    image: web:2
    command: serve --id @{index+1}
    templated: true
    instances: 3
    version: 2
    strategy: prefer-separate
    requires: zone in [a, b*] and not (memory < 1G)
    ports: ["8088:80", {target: 53-54, protocol: udp, host_ip: "::1"}]
    environment: {MODE: "@{case 0}lead@{else}follow@{end}"}
    configs: [{target: /etc/web, content: text, mode: "0600"}]
    secrets: [password]
    healthcheck: {test: [CMD, ok], interval: 5s, retries: 2}
    limits: {memory: 1G, pids: 100}
    depends_on: [db]
    tags: [front]
    spread: [{label: zone, max_skew: 2}]
    anti_affinity: [{tag: front, soft: true}]
    update_config: {parallelism: 1, order: start-first, monitor: 10s, failure_action: rollback}
    min_available: 50%
  - name: db
    image: db:1
    memory: 2G
    priority: 5
    start_level: 1
    standby: true
    volumes: [{source: data, target: /data, size: 10G, rank: free / size, requires: tier = fast}]
  - name: train
    image: train:1
    instances: 2
    max_instances: 4
    cpu: 1.5
    gang: true
    strategy: rank
    strategy_options: {by: free_memory / 1G - 2 * instances}
    devices: [{kind: gpu, share: 0.5, models: [T4]}]
    affinity: [{service: web, per: zone}]
    volumes: ["cache:/cache", "/srv:/srv:ro"]
  - {name: probe, app: ops, command: [probe], instances: per-host, cpu: 0.1}
pools:
  - name: default
    grace: 1m
    overcommit: {cpu: 4}
    size: {max: {cpu: 8}, default: {memory: 64M}}
    dispatch: {placed_per_cycle: 5}
    make_room: true
    preempt: true
  - {name: safe, redundancy: host, strategy: pack, labels: {tier: gold}}
datastores:
  - {name: nfs, path: /mnt/nfs, size: 1T, shared: true, hosts: zone = *, labels: {tier: fast}}
hosts:
  - {name: a1, cores: 8, memory: 32G, labels: {zone: a}, load: 0.5, reserve: {cpu: 1}}
  - {name: a2, cores: 4, memory: 8G, labels: {zone: b}, devices: [{kind: gpu, count: 2, model: T4}]}
  - {name: a3, cores: 4, memory: 8G, labels: {zone: b}, state: lost, unreachable_since: 1767220000}
  - {name: a4, cores: 4, memory: 8G, labels: {zone: a}, cordoned: true}
  - {name: b1, cores: 2, memory: 4G, pool: safe, burst: true, faults: {docker: stopped}}
placements:
  - service: web
    index: 0
    host: a1
    serial: 1
    revision: old
    claims: ["port:8088/tcp"]
    status: {phase: running, health: healthy, started_at: 1767220000, endpoints: [{target: 80, published: 8088}]}
  - {service: web, index: 0, host: a2, serial: 7, goal: overlap, since: 1767225590}
  - {service: web, index: 1, host: a3}
  - {service: web, index: 2, host: a4, serial: 2}
  - {service: db, host: a1, serial: 2, claims: ["disk:data=nfs:/mnt/nfs"]}
  - {service: db, host: a2, goal: standby, claims: ["primary:a1"]}
  - {service: train, host: a2, claims: ["device:gpu0=500"], marks: [founder]}
  - {service: train, index: 1, host: a2, devices: [gpu1], status: {phase: failed, failures: 3}}
data: [{service: train, index: 0, host: a2}]
disks: [{service: db, volume: data, datastore: nfs, host: a1}]
settings: {auto_rebalance: true, rebalance_moves: 5, max_running_jobs: 3}
history: [{name: web, image: "web:1", version: 1}]
jobs:
  - {id: 1, kind: rollout, service: web, previous: old, status: {state: running, started: 1767225590}}
  - {id: 2, kind: drain, host: a4, reason: "rate-limit:1:drains", after: [{job: 1, states: [done]}]}
  - id: a3
    kind: rebalance
    planned: 1767225590
    moves: [{service: web, index: 2, source: a4, serial: 2, target: a1}]
    status: {state: running, total: 1, skipped: {0: gone}, blocked: [{service: shop.web, index: 2, reason: full}]}
grants: [{app: shop, pools: [default], hosts: [a*], privileges: [process], quota: {cpu: 16}}]
filters: [{id: 1, action: rate-limit, limit: 1, when: kind = drain, watermark: [1, 0]}]
schedules:
  - {name: shop.nightly, action: restart, app: shop, cron: 0 2 * * *, timezone: Europe/Berlin, handled: 1767000000}
  - {name: shop.once, action: scale, app: shop, services: [web], instances: 2, at: 1767229200}
