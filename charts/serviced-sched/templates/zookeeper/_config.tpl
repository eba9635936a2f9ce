{{- define "serviced-sched.zookeeperFiles" -}}
{{- $tls := .Values.zookeeper.tls -}}
zoo.cfg: |
  dataDir=/data
  {{- if $tls.secret }}
  secureClientPort=2181
  serverCnxnFactory=org.apache.zookeeper.server.NettyServerCnxnFactory
  ssl.keyStore.location=/tmp/member.pem
  ssl.trustStore.location=/tls/ca.crt
  ssl.trustStore.type=PEM
  ssl.clientAuth={{ if $tls.clientSecret }}need{{ else }}none{{ end }}
  # For the probes.
  clientPortAddress=127.0.0.1
  clientPort=2182
  {{- else }}
  clientPort=2181
  {{- end }}
  # Sessions expire on a tick, so a short one makes failover prompt. The limits count ticks.
  tickTime=500
  initLimit=60
  syncLimit=10
  maxSessionTimeout=60000
  # Many workers may come from one address.
  maxClientCnxns=0
  autopurge.purgeInterval=1
  autopurge.snapRetainCount=3
  admin.enableServer=false
  standaloneEnabled=false
  quorumListenOnAllIPs=true
  4lw.commands.whitelist=ruok,srvr
  {{- range $ordinal, $host := include "serviced-sched.members" . | splitList " " }}
  server.{{ add1 $ordinal }}={{ $host }}:2888:3888
  {{- end }}
start.sh: |
  set -eu
  echo "$((${POD_NAME##*-} + 1))" > /data/myid
  {{- if $tls.secret }}
  if [[ $(</tls/tls.key) != *"BEGIN PRIVATE KEY"* ]]; then
    echo "zookeeper.tls.secret: tls.key must be in PKCS #8; convert it with: openssl pkey -in OLD -out NEW" >&2
    exit 1
  fi
  (umask 077; cat /tls/tls.key <(echo) /tls/tls.crt > /tmp/member.pem)
  {{- end }}
  exec zkServer.sh start-foreground /config/zoo.cfg
probe.sh: |
  # probe.sh WORD TEXT passes if the server's answer to WORD holds TEXT.
  set -eu
  exec 3<>/dev/tcp/127.0.0.1/{{ if $tls.secret }}2182{{ else }}2181{{ end }}
  printf %s "$1" >&3
  answer=$(timeout 4 cat <&3)
  echo "$answer"
  [[ $answer == *"$2"* ]]
{{- end }}
