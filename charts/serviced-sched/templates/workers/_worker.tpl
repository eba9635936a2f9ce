{{/* What the two kinds of worker pod have in common. */}}

{{- define "serviced-sched.workerSettings" -}}
{{- $workers := .Values.workers -}}
{{- $reserves := dict -}}
role: worker
{{ include "serviced-sched.commonSettings" . }}
{{- include "serviced-sched.securitySettings" (dict "root" . "name" "worker") }}
pool: {{ quote $workers.pool }}
{{- with $workers.labels }}
labels:
  {{- toYaml . | nindent 2 }}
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
{{- if .Values.workers.registrySecret }}
- {name: registry, mountPath: /etc/serviced-sched/registry, readOnly: true}
{{- end }}
{{- end }}

{{- define "serviced-sched.workerVolumes" -}}
{{ include "serviced-sched.agentVolumes" (dict "root" . "name" "worker") }}
{{- with .Values.workers.registrySecret }}
- name: registry
  secret:
    secretName: {{ quote . }}
    items:
      - {key: .dockerconfigjson, path: config.json}
{{- end }}
{{- end }}
