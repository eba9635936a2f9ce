{{- define "serviced-sched.zookeeperFiles" -}}
zoo.cfg: |
  dataDir=/data
  secureClientPort=2181
  serverCnxnFactory=org.apache.zookeeper.server.NettyServerCnxnFactory
  sslQuorum=true
  {{- range list "ssl" "ssl.quorum" }}
  {{ . }}.keyStore.location=/tmp/member.pem
  {{ . }}.trustStore.location=/tls/ca.crt
  {{ . }}.trustStore.type=PEM
  {{ . }}.clientAuth=need
  {{- end }}
  # A member would look a caller's name up by its address, which fails for a pod that is new.
  # The CA signs only for members and schedulers, so its signature is enough.
  ssl.quorum.hostnameVerification=false
  # Sessions expire on a tick, so a short one makes failover prompt. The limits count ticks.
  tickTime=500
  initLimit=60
  syncLimit=10
  maxSessionTimeout=60000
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
  # ZooKeeper reads a key only in PKCS #8.
  (umask 077; openssl pkey -in /tls/tls.key > /tmp/member.pem)
  cat /tls/tls.crt >> /tmp/member.pem
  exec zkServer.sh start-foreground /config/zoo.cfg
probe.sh: |
  # probe.sh WORD TEXT passes if the server's answer to WORD holds TEXT.
  set -eu
  answer=$(printf %s "$1" | timeout 4 openssl s_client -quiet -connect 127.0.0.1:2181 \
    -cert /tmp/member.pem -cert_chain /tmp/member.pem -CAfile /tls/ca.crt 2>&1) || true
  echo "$answer"
  [[ $answer == *"$2"* ]]
{{- end }}
