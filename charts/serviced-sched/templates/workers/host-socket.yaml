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
      serviceAccountName: {{ include "serviced-sched.name" $part }}
      # Health checks go to Docker's bridge, and published ports are the node's.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      securityContext:
        supplementalGroups: [{{ int64 $socket.group }}]
      {{- if include "serviced-sched.hasNetwork" . }}
      # The network daemon finds a container by the process id that Docker gives.
      hostPID: true
      initContainers:
        {{- include "serviced-sched.networkSidecar" . | nindent 8 }}
      {{- end }}
      containers:
        - name: worker
          {{- include "serviced-sched.container" . | nindent 10 }}
          command:
            - /bin/sh
            - -ec
            - |
              {{- include "serviced-sched.prepareNode" . | nindent 14 }}
              {{- if include "serviced-sched.hasNetwork" . }}
              until [ -w "$link" ]; do sleep 1; done  # the sidecar hands it over
              {{- end }}
              exec serviced-sched "$@"
            - worker
          {{- include "serviced-sched.workerArgs" . | nindent 10 }}
          env:
            {{- include "serviced-sched.agentEnv" (dict "field" "spec.nodeName") | nindent 12 }}
            # The agent does not listen on every address, since a node may have a public one too.
            - name: SERVICED_SCHED_LISTEN
              value: "{{ printf (eq .Values.ipFamily "IPv6" | ternary "[%s]" "%s") "$(SERVICED_SCHED_ADVERTISE)" }}:{{ $socket.port }}"
            {{- include "serviced-sched.workerEnv" . | nindent 12 }}
          ports:
            - {name: https, containerPort: {{ $socket.port }}, hostPort: {{ $socket.port }}}
          {{- include "serviced-sched.agentProbes" . | nindent 10 }}
          resources:
            {{- .Values.workers.resources | default dict | toYaml | nindent 12 }}
          volumeMounts:
            {{- include "serviced-sched.workerMounts" . | nindent 12 }}
            - {name: engine, mountPath: /run/engine/docker.sock}
            {{- if include "serviced-sched.hasNetwork" . }}
            - {name: network, mountPath: /var/lib/serviced-sched-network}
            {{- end }}
      volumes:
        {{- include "serviced-sched.workerVolumes" . | nindent 8 }}
        - name: engine
          hostPath: {path: {{ quote $socket.path }}, type: Socket}
{{- end }}
