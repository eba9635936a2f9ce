{{- if eq .Values.workers.mode "dind" }}
{{- $dind := .Values.workers.dind }}
{{- $part := dict "root" . "name" "worker" "values" .Values.workers }}
apiVersion: v1
kind: Service
metadata:
  {{- include "serviced-sched.metadata" $part | nindent 2 }}
spec:
  clusterIP: None
  # Instances keep serving while their agent is cut off from the schedulers.
  publishNotReadyAddresses: true
  selector:
    {{- include "serviced-sched.selector" $part | nindent 4 }}
  ports:
    - {name: https, port: 4980, targetPort: https}
---
{{- with dig "service" "ports" list $dind }}
apiVersion: v1
kind: Service
metadata:
  {{- include "serviced-sched.metadata" (dict "root" $ "name" "published") | nindent 2 }}
  {{- with $dind.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $dind.service.type | default "ClusterIP" }}
  # Every worker is unready while ZooKeeper is down, and that must not stop the traffic.
  publishNotReadyAddresses: true
  selector:
    {{- include "serviced-sched.selector" $part | nindent 4 }}
  ports:
    {{- range . }}
    {{- $protocol := .protocol | default "TCP" }}
    - {name: {{ lower $protocol }}-{{ .port }}, port: {{ .port }}, protocol: {{ $protocol }}}
    {{- end }}
---
{{- end }}
# This is a StatefulSet, so that a restarted pod is the same host, with the same volumes.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "serviced-sched.metadata" $part | nindent 2 }}
spec:
  replicas: {{ $dind.replicas }}
  serviceName: {{ include "serviced-sched.name" $part }}
  podManagementPolicy: Parallel
  # This gives one worker's instances time to start again before the next worker restarts.
  minReadySeconds: 15
  selector:
    matchLabels:
      {{- include "serviced-sched.selector" $part | nindent 6 }}
  template:
    metadata:
      {{- include "serviced-sched.workerPodMetadata" . | nindent 6 }}
    spec:
      # No fsGroup: it would change the group of every file in every image and volume.
      {{- include "serviced-sched.pod" (dict "root" . "name" "worker" "values" (merge (dict "antiAffinity" "soft") .Values.workers)) | nindent 6 }}
      serviceAccountName: {{ include "serviced-sched.name" $part }}
      terminationGracePeriodSeconds: 60
      securityContext:
        # This lets the agent, which is not root, answer its containers' DNS.
        sysctls: [{name: net.ipv4.ip_unprivileged_port_start, value: "53"}]
      {{- if include "serviced-sched.hasNetwork" . }}
      # The network daemon finds a container by the process id that Docker gives.
      shareProcessNamespace: true
      {{- end }}
      initContainers:
        {{- if include "serviced-sched.hasNetwork" . }}
        # The network sidecar comes first, so that it stops last.
        {{- include "serviced-sched.networkSidecar" . | nindent 8 }}
        {{- end }}
        # A sidecar, which starts before the agent and stops after it.
        - name: docker
          restartPolicy: Always
          {{- include "serviced-sched.image" $dind.image | nindent 10 }}
          securityContext:
            privileged: true
          command:
            - /bin/sh
            - -ec
            - |
              # On cgroup v2 a privileged container sees the node's whole tree, and Docker would put
              # its containers at the top, outside this one's memory limit (moby/moby#45378).
              if [ -f /sys/fs/cgroup/cgroup.controllers ]; then
                own=$(sed -n 's/^0:://p' /proc/self/cgroup)
                folder=/sys/fs/cgroup${own%/}
                # A cgroup can pass its controllers on only once it has no process of its own.
                mkdir -p "$folder/daemon"
                for pid in $(cat "$folder/cgroup.procs"); do
                  echo "$pid" 2>/dev/null > "$folder/daemon/cgroup.procs" || true  # it may have ended
                done
                controllers=$(sed -E 's/[^ ]+/+&/g' "$folder/cgroup.controllers")
                # A probe that started during the move is still there, but ends by itself.
                until echo "$controllers" > "$folder/cgroup.subtree_control"; do sleep 1; done
                # At the limit, the kernel is to kill one process, and not the daemon with all of them.
                # The file is read-only in a private cgroup namespace.
                echo 0 2>/dev/null > "$folder/memory.oom.group" || true
                set -- "$@" "--cgroup-parent=${own%/}/docker"
              fi
              # Unless the first word is dockerd, the image's entrypoint adds a TCP listener.
              exec dockerd-entrypoint.sh dockerd "$@"
            - docker
          args:
            - --host=unix:///run/engine/docker.sock
            - --group=10001
            - --mtu={{ $dind.mtu }}
            {{- range $dind.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: DOCKER_HOST, value: "unix:///run/engine/docker.sock"}
          startupProbe:
            exec:
              command: [docker, version]
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 150
          resources:
            requests: {cpu: {{ quote $dind.cores }}, memory: {{ $dind.memory }}}
            limits: {memory: {{ $dind.memory }}}
          volumeMounts:
            - {name: engine, mountPath: /run/engine}
            - {name: data, mountPath: /var/lib/docker}
      containers:
        - name: worker
          {{- include "serviced-sched.container" . | nindent 10 }}
          {{- include "serviced-sched.workerArgs" . | nindent 10 }}
          env:
            {{- include "serviced-sched.agentEnv" (dict "field" "metadata.name") | nindent 12 }}
            {{- include "serviced-sched.workerEnv" . | nindent 12 }}
          ports:
            - {name: https, containerPort: 4980}
          {{- include "serviced-sched.agentProbes" . | nindent 10 }}
          resources:
            {{- .Values.workers.resources | default dict | toYaml | nindent 12 }}
          volumeMounts:
            {{- include "serviced-sched.workerMounts" . | nindent 12 }}
            - {name: engine, mountPath: /run/engine}
            # The agent measures the free space here, and removes unused images when it is low.
            - {name: data, mountPath: /var/lib/docker, readOnly: true}
      volumes:
        {{- include "serviced-sched.workerVolumes" . | nindent 8 }}
        - {name: engine, emptyDir: {}}
  {{- if $dind.persistence.enabled }}
  {{- include "serviced-sched.dataClaim" $dind.persistence | nindent 2 }}
  {{- else }}
        - {name: data, emptyDir: {}}
  {{- end }}
---
{{ include "serviced-sched.disruptionBudget" $part }}
{{- end }}
