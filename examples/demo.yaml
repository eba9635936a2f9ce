# Small web servers under three strategies: `make demo` runs this on three local hosts.
# They are plain processes, so nothing but Python is needed.
app: demo

x-web-server: &web-server
  command: exec python3 -u hello.py
  ports: [8000]                 # each instance gets a free port of its own; `ps` shows it
  cpu: 0.1
  memory: 256M
  healthcheck: {http: 8000}
  configs:
    - {target: /hello.py, file: hello.py}

services:
  - name: web                   # one on each host, so losing a host costs one instance
    <<: *web-server
    instances: 3
    strategy: prefer-separate

  - name: batch                 # together, leaving the other hosts free
    <<: *web-server
    instances: 2
    strategy: pack

  - name: api                   # wherever there is most room
    <<: *web-server
    instances: 2
    strategy: balance
