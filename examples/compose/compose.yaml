# An ordinary Compose file. With Docker running:
#
#     serviced-sched up examples/compose --hosts 2
#     WEB_REPLICAS=4 serviced-sched plan examples/compose --profile debug
name: guestbook

services:
  web:
    image: nginx:${NGINX_VERSION:-1.27}-alpine
    ports: ["80"] # each replica gets a free port of its host, which `ps` shows
    configs:
      - source: page
        target: /usr/share/nginx/html/index.html
    healthcheck:
      test: wget -q -O /dev/null http://127.0.0.1/
      interval: 5s
    depends_on:
      cache: {condition: service_healthy}
    deploy:
      replicas: ${WEB_REPLICAS:-2}
      resources:
        reservations: {cpus: "0.1", memory: 32M}
        limits: {memory: 128M}
      update_config: {order: start-first, failure_action: rollback}
    x-serviced-sched:
      strategy: prefer-separate
      min_available: 1

  cache:
    image: redis:7-alpine
    volumes: [cache:/data]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s

  monitor:
    image: redis:7-alpine
    command: redis-cli -h cache monitor
    depends_on: [cache]
    profiles: [debug]

configs:
  page:
    content: |
      <h1>Guestbook</h1>

volumes:
  cache:
