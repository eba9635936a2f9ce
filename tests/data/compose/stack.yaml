version: "3.9"
name: stack
x-limits: &limits
  limits: {cpus: "1.5", memory: 256m, pids: 100}

services:
  web:
    image: shop/web:${STACK_TAG:-3}
    entrypoint: /bin/start --title "my shop"
    command: [serve, $$HOME]
    user: "1000:1000"
    working_dir: /app
    init: true
    pull_policy: always
    stop_signal: SIGINT
    stop_grace_period: 1m30s
    cap_add: [NET_ADMIN]
    cap_drop: [ALL]
    environment: [MODE=a=b, EMPTY=, STACK_ABSENT]
    labels: [tier=front, bare]
    ports:
      - 80
      - 8080:80
      - 127.0.0.1:53:53/udp
      - "[::1]:6000:6000"
      - 9000-9002:90-92
      - {target: 443, published: "8443", protocol: tcp, mode: ingress, name: tls}
    volumes:
      - data:/data
      - ./site/:/site/:ro,z
      - ~/media:/media
      - {type: bind, source: /etc/ssl, target: /ssl, read_only: true}
      - {type: volume, source: data, target: /again, volume: {nocopy: true}}
    devices: [/dev/fuse, /dev/sda:/dev/xvda:r, {source: /dev/a, target: /dev/b, permissions: rw}]
    secrets:
      - token
      - {source: key, target: tls.pem, uid: "7", gid: "8", mode: 0400}
    configs:
      - page
      - {source: page, target: /etc/page, mode: 0440}
    healthcheck: {test: [CMD, check, now], interval: 5s, retries: 2, start_period: 1m}
    depends_on:
      db: {condition: service_healthy}
    links: [agent:monitor]
    deploy:
      replicas: 3
      labels: {traefik.http.routers.web.rule: Host(`shop.example.com`)}
      resources:
        <<: *limits
        reservations:
          cpus: "0.25"
          memory: 64M
          devices: [{capabilities: [gpu], count: 2}]
      placement:
        constraints: [node.role == worker, node.labels.zone != c]
        preferences: [{spread: node.labels.zone}]
        max_replicas_per_node: 2
      update_config:
        {parallelism: 2, delay: 5s, monitor: 1m, order: start-first, failure_action: rollback}
      rollback_config: {parallelism: 0}
      restart_policy: {condition: on-failure, max_attempts: 3}
    x-serviced-sched: {strategy: pack}

  db:
    image: postgres:17
    privileged: true
    scale: 2
    cpus: 0.5
    mem_limit: 1g
    mem_reservation: 512m
    healthcheck: {test: pg_isready || exit 1}
    networks:
      default: {aliases: [postgres]}

  agent:
    image: shop/agent
    entrypoint: []
    network_mode: host
    healthcheck: {disable: true}
    deploy: {mode: global}

volumes:
  data:
secrets:
  token: {external: true}
  key: {file: ./key.pem}
configs:
  page: {content: "<h1>${STACK_TITLE:-Shop}</h1>"}
