{{/* What the two kinds of worker pod have in common. */}}

{{- define "serviced-sched.workerSettings" -}}
{{- $workers := .Values.workers -}}
{{- $reserves := dict -}}
role: worker
{{ include "serviced-sched.commonSettings" . }}
pool: {{ quote $workers.pool }}
{{ include "serviced-sched.networkSettings" . }}
{{- with $workers.labels }}
labels:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with $workers.namedResources }}
resources:
  {{- range $name, $amount := . }}
  {{ quote $name }}: {{ int64 $amount }}
  {{- end }}
{{- end }}
{{- if eq $workers.mode "dind" }}
{{ include "serviced-sched.listenEverywhere" . }}
# Measuring would give the whole node's.
cores: {{ $workers.dind.cores }}
memory: {{ $workers.dind.memory }}
{{- $reserves = dict "reserve-cpu" "0.1" "reserve-memory" "256M" }}
{{- end }}
{{- range $setting, $value := dict "reserve-cpu" $workers.reserveCpu "reserve-memory" $workers.reserveMemory }}
{{- with (kindIs "invalid" $value | ternary "" (toString $value)) | default (get $reserves $setting) }}
{{ $setting }}: {{ . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "serviced-sched.workerPodMetadata" -}}
{{- $annotations := dict
  "checksum/config" (include "serviced-sched.workerSettings" . | sha256sum)
  "kubectl.kubernetes.io/default-container" "worker" -}}
{{ include "serviced-sched.podMetadata" (dict "root" . "name" "worker" "values" .Values.workers "annotations" $annotations) }}
{{- end }}

{{- define "serviced-sched.workerArgs" -}}
args:
  - kubernetes
  - join
  - --admission=https://{{ include "serviced-sched.fullname" . }}-scheduler.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}:4979
  - --certified-name={{ include "serviced-sched.apiHost" . }}
  - --ca-file=/etc/serviced-sched/secrets/ca
{{- end }}

{{/* Shell commands for each container of a hostSocket pod. */}}
{{- define "serviced-sched.prepareNode" -}}
# A node's name may have 253 characters, and a host's only 63. The admission sidecar shortens it alike.
if [ "${#SERVICED_SCHED_NAME}" -gt 63 ]; then
  digest=$(printf %s "$SERVICED_SCHED_NAME" | sha256sum)
  SERVICED_SCHED_NAME=$(printf %.54s-%.8s "$SERVICED_SCHED_NAME" "$digest")
fi
{{- if include "serviced-sched.hasNetwork" . }}
# The network's folder is the node's. The other container may have linked it already.
link="/var/lib/serviced-sched/$SERVICED_SCHED_NAME.network"
ln -sT /var/lib/serviced-sched-network "$link" 2>/dev/null || [ -L "$link" ]
{{- end }}
{{- end }}

{{- define "serviced-sched.workerEnv" -}}
- {name: DOCKER_HOST, value: "unix:///run/engine/docker.sock"}
{{- if .Values.workers.registrySecret }}
- {name: DOCKER_CONFIG, value: /etc/serviced-sched/registry}
{{- end }}
{{- with .Values.workers.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "serviced-sched.workerMounts" -}}
{{ include "serviced-sched.agentMounts" (dict "root" . "name" "worker") }}
{{ include "serviced-sched.accountMount" . }}
# A container sees only its own cgroup. Without the node's, measuring use would be slow and costly.
- {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
{{- if .Values.workers.registrySecret }}
- {name: registry, mountPath: /etc/serviced-sched/registry, readOnly: true}
{{- end }}
{{- end }}

{{- define "serviced-sched.workerVolumes" -}}
{{ include "serviced-sched.agentVolumes" (dict "root" . "name" "worker") }}
{{ include "serviced-sched.accountVolume" true }}
- name: cgroups
  hostPath: {path: /sys/fs/cgroup, type: Directory}
{{- if include "serviced-sched.hasNetwork" . }}
{{ include "serviced-sched.networkVolumes" . }}
{{- end }}
{{- with .Values.workers.registrySecret }}
- name: registry
  secret:
    secretName: {{ quote . }}
    items:
      - {key: .dockerconfigjson, path: config.json}
{{- end }}
{{- end }}
