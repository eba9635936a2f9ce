# A web server on each of the trial's hosts. `ps` shows their ports.
app: hello

services:
  - name: web
    image: busybox:1.37
    command: httpd -f -p 8080 -h /site
    instances: 3
    memory: 16M
    strategy: prefer-separate
    ports: [8080]
    healthcheck: {http: 8080}
    configs:
      - target: /site/index.html
        content: |
          Hello from serviced-sched
