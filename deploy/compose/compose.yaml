# A trial cluster on one Linux machine: three agents that share its Docker daemon, and ZooKeeper.
# docs/image.md has the steps. Settings come from the environment, or from .env in this folder.
name: serviced-sched-trial

x-settings: &settings
  SERVICED_SCHED_TOKEN: ${SERVICED_SCHED_TOKEN:?set it to the output of openssl rand -hex 24}
  SERVICED_SCHED_SECRET_KEY: ${SERVICED_SCHED_SECRET_KEY:?set it to the output of openssl rand -hex 32}
  # Without these, any user of this machine could write to ZooKeeper, and so become root.
  SERVICED_SCHED_ZOOKEEPER_SCHEDULER_PASSWORD: ${TRIAL_SCHEDULER_PASSWORD:?set it to the output of openssl rand -hex 24}
  SERVICED_SCHED_ZOOKEEPER_WORKER_PASSWORD: ${TRIAL_WORKER_PASSWORD:?set it to the output of openssl rand -hex 24}
  SERVICED_SCHED_ZOOKEEPER: 127.0.0.1:${TRIAL_ZOOKEEPER_PORT:-2181}
  SERVICED_SCHED_SESSION_TIMEOUT: 6s
  SERVICED_SCHED_PUBLISH: 127.0.0.1
  SERVICED_SCHED_NETWORK: local # a machine can have only one agent with the cluster network

x-agent: &agent
  image: ${TRIAL_IMAGE:-serviced-sched}
  pull_policy: never # it is built here; a registry's image of that name would be someone else's
  command: [bootstrap, --foreground, --no-join-token] # each agent gets a certificate, and serves HTTPS
  # Health checks go to a container's address on its app's network, which the host can reach
  # and a Compose network cannot.
  network_mode: host
  group_add:
    - ${DOCKER_GID:?set it to the output of stat -c %g /var/run/docker.sock}
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on: [zookeeper]
  healthcheck:
    test:
      - CMD
      - python3
      - -c
      - |
        import http.client, os, ssl, sys
        ca = f"/var/lib/serviced-sched/{os.environ['SERVICED_SCHED_NAME']}.identity/ca.pem"
        tls = ssl.create_default_context(cafile=ca)
        agent = http.client.HTTPSConnection(os.environ["SERVICED_SCHED_LISTEN"], context=tls)
        agent.request("GET", "/readyz")
        sys.exit(agent.getresponse().status != 200)
    interval: 5s
    timeout: 5s
    start_period: 60s

x-docker-socket: &docker-socket
  type: bind
  source: ${TRIAL_DOCKER_SOCKET:-/var/run/docker.sock}
  target: /var/run/docker.sock

services:
  zookeeper:
    image: ${TRIAL_ZOOKEEPER_IMAGE:-zookeeper:3.8}
    environment:
      ZOO_TICK_TIME: "500" # a dead leader is noticed up to one tick late
      ZOO_AUTOPURGE_PURGEINTERVAL: "1"
      ZOO_ADMINSERVER_ENABLED: "false"
    ports: ["127.0.0.1:${TRIAL_ZOOKEEPER_PORT:-2181}:2181"]
    volumes: ["zookeeper-data:/data", "zookeeper-log:/datalog"]

  trial-1:
    <<: *agent
    environment:
      <<: *settings
      SERVICED_SCHED_NAME: trial-1
      SERVICED_SCHED_LISTEN: 127.0.0.1:${TRIAL_PORT_1:-4980}
    volumes: [*docker-socket, "trial-1:/var/lib/serviced-sched"]

  trial-2:
    <<: *agent
    environment:
      <<: *settings
      SERVICED_SCHED_NAME: trial-2
      SERVICED_SCHED_LISTEN: 127.0.0.1:${TRIAL_PORT_2:-4981}
    volumes: [*docker-socket, "trial-2:/var/lib/serviced-sched"]

  trial-3:
    <<: *agent
    environment:
      <<: *settings
      SERVICED_SCHED_NAME: trial-3
      SERVICED_SCHED_LISTEN: 127.0.0.1:${TRIAL_PORT_3:-4982}
    volumes: [*docker-socket, "trial-3:/var/lib/serviced-sched"]

volumes:
  zookeeper-data:
  zookeeper-log:
  trial-1:
  trial-2:
  trial-3:
