{{/* The workers' cluster network. */}}

{{/* The network's values, as YAML. After `helm upgrade --reuse-values` from an older chart there are none. */}}
{{- define "serviced-sched.clusterNetwork" -}}
{{- $workers := .Values.workers -}}
{{- $given := $workers.clusterNetwork | default dict -}}
{{- $fromDind := max 576 (min 65000 (sub (int $workers.dind.mtu) 80)) -}}
kind: {{ $given.kind | default "wireguard" }}
port: {{ $given.port | default 4981 }}
mtu: {{ $given.mtu | default (eq $workers.mode "dind" | ternary $fromDind 0) }}
resources: {{ $given.resources | default dict | toJson }}
{{- end }}

{{/* Empty if the workers have no cluster network. */}}
{{- define "serviced-sched.hasNetwork" -}}
{{- if ne (include "serviced-sched.clusterNetwork" . | fromYaml).kind "local" }}true{{ end }}
{{- end }}

{{- define "serviced-sched.networkSettings" -}}
{{- $network := include "serviced-sched.clusterNetwork" . | fromYaml -}}
network: {{ $network.kind }}
{{- if include "serviced-sched.hasNetwork" . }}
network-port: {{ $network.port }}
{{- with $network.mtu }}
network-mtu: {{ . }}
{{- end }}
network-sidecar: true
{{- end }}
{{- end }}

{{/*
The daemon, as a native sidecar. It has no startup probe, because it waits for the agent, which
Kubernetes would start only after that probe had passed.
*/}}
{{- define "serviced-sched.networkSidecar" -}}
{{- $network := include "serviced-sched.clusterNetwork" . | fromYaml -}}
{{- $onNode := eq .Values.workers.mode "hostSocket" -}}
- name: network
  restartPolicy: Always
  {{- include "serviced-sched.image" (merge (dict) .Values.image (dict "tag" .Chart.AppVersion)) | nindent 2 }}
  terminationMessagePolicy: FallbackToLogsOnError
  securityContext:
    privileged: true
    runAsUser: 0
    runAsGroup: 0
    readOnlyRootFilesystem: true
  {{- if $onNode }}
  command:
    - /bin/sh
    - -ec
    - |
      chown 10001:10001 /var/lib/serviced-sched-network
      chmod 700 /var/lib/serviced-sched-network
      {{- include "serviced-sched.prepareNode" . | nindent 6 }}
      exec serviced-sched network serve
  {{- else }}
  args: [network, serve]
  {{- end }}
  env:
    - {name: SERVICED_SCHED_CONFIG, value: /etc/serviced-sched/config/agent.yaml}
    - name: SERVICED_SCHED_NAME
      valueFrom:
        fieldRef: {fieldPath: {{ $onNode | ternary "spec.nodeName" "metadata.name" }}}
  ports:
    - {name: wireguard, containerPort: {{ $network.port }}, protocol: UDP}
    - {name: vxlan, containerPort: {{ add1 $network.port }}, protocol: UDP}
  resources:
    {{- toYaml $network.resources | nindent 4 }}
  volumeMounts:
    - {name: config, mountPath: /etc/serviced-sched/config, readOnly: true}
    - {name: state, mountPath: /var/lib/serviced-sched}
    - {name: network-run, mountPath: /run}
    {{- if $onNode }}
    - {name: network, mountPath: /var/lib/serviced-sched-network}
    - {name: xtables-lock, mountPath: /run/xtables.lock}
    {{- end }}
{{- end }}

{{- define "serviced-sched.networkVolumes" -}}
- {name: network-run, emptyDir: {}}
{{- if eq .Values.workers.mode "hostSocket" }}
# The node's containers outlive the pod, so the key and the last known rules must do so too.
- name: network
  hostPath:
    path: /var/lib/serviced-sched-network/{{ .Release.Namespace }}.{{ include "serviced-sched.fullname" . }}
    type: DirectoryOrCreate
- name: xtables-lock
  hostPath: {path: /run/xtables.lock, type: FileOrCreate}
{{- end }}
{{- end }}
