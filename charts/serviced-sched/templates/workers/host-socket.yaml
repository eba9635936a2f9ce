{{- if eq .Values.workers.mode "hostSocket" }}
{{- $socket := .Values.workers.hostSocket }}
{{- $nodes := merge (dict $socket.nodeLabel "true") (.Values.workers.nodeSelector | default dict) }}
{{- $part := dict "root" . "name" "worker" "values" (merge (dict "nodeSelector" $nodes) .Values.workers) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "serviced-sched.metadata" $part | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "serviced-sched.selector" $part | nindent 6 }}
  template:
    metadata:
      {{- include "serviced-sched.workerPodMetadata" . | nindent 6 }}
    spec:
      {{- include "serviced-sched.pod" $part | nindent 6 }}
      # Health checks go to Docker's bridge, and published ports are the node's.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      securityContext:
        supplementalGroups: [{{ int64 $socket.group }}]
      containers:
        - name: worker
          {{- include "serviced-sched.container" . | nindent 10 }}
          command:
            - /bin/sh
            - -ec
            - |
              # A node's name may have 253 characters, and a host's only 63.
              if [ "${#SERVICED_SCHED_NAME}" -gt 63 ]; then
                digest=$(printf %s "$SERVICED_SCHED_NAME" | sha256sum)
                SERVICED_SCHED_NAME=$(printf %.54s-%.8s "$SERVICED_SCHED_NAME" "$digest")
              fi
              exec serviced-sched agent
          env:
            {{- include "serviced-sched.agentEnv" (dict "field" "spec.nodeName") | nindent 12 }}
            # Not every address, since a node may have a public one too.
            - name: SERVICED_SCHED_LISTEN
              value: "{{ printf (eq .Values.ipFamily "IPv6" | ternary "[%s]" "%s") "$(SERVICED_SCHED_ADVERTISE)" }}:{{ $socket.port }}"
            {{- include "serviced-sched.workerEnv" . | nindent 12 }}
          ports:
            - {name: http, containerPort: {{ $socket.port }}, hostPort: {{ $socket.port }}}
          {{- include "serviced-sched.agentProbes" . | nindent 10 }}
          resources:
            {{- .Values.workers.resources | default dict | toYaml | nindent 12 }}
          volumeMounts:
            {{- include "serviced-sched.workerMounts" . | nindent 12 }}
            - {name: engine, mountPath: /run/engine/docker.sock}
      volumes:
        {{- include "serviced-sched.workerVolumes" . | nindent 8 }}
        - name: engine
          hostPath: {path: {{ quote $socket.path }}, type: Socket}
{{- end }}
