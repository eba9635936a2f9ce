{{- define "serviced-sched.zookeeperFiles" -}}
zoo.cfg: |
  dataDir=/data
  clientPort=2181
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
  exec zkServer.sh start-foreground /config/zoo.cfg
probe.sh: |
  # probe.sh WORD TEXT passes if the server's answer to WORD holds TEXT.
  set -eu
  exec 3<>/dev/tcp/127.0.0.1/2181
  printf %s "$1" >&3
  answer=$(timeout 4 cat <&3)
  echo "$answer"
  [[ $answer == *"$2"* ]]
{{- end }}
