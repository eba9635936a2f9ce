{{/*
Names, labels and addresses. A `part` describes one component: (dict "root" $ "name" COMPONENT "values" ITS_VALUES).
*/}}

{{/* The name has at most 42 characters, since a StatefulSet whose name has over 52 cannot make its pods. */}}
{{- define "serviced-sched.fullname" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if not (contains .Chart.Name $name) -}}
{{- $name = printf "%s-%s" $name .Chart.Name -}}
{{- end -}}
{{- if gt (len $name) 42 -}}
{{- $name = printf "%s-%s" (trunc 35 $name | trimSuffix "-") (sha256sum .Release.Name | trunc 6) -}}
{{- end -}}
{{- .Values.fullnameOverride | default $name -}}
{{- end }}

{{- define "serviced-sched.name" -}}
{{ include "serviced-sched.fullname" .root }}-{{ .name }}
{{- end }}

{{- define "serviced-sched.releaseLabels" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Pods get only these labels, so that a new chart version alone restarts nothing. */}}
{{- define "serviced-sched.selector" -}}
{{ include "serviced-sched.releaseLabels" .root }}
app.kubernetes.io/component: {{ .name }}
{{- end }}

{{- define "serviced-sched.labels" -}}
{{ include "serviced-sched.selector" . }}
app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .root.Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .root.Chart.Name .root.Chart.Version | replace "+" "_" }}
{{- end }}

{{/* Takes a `part`. Its optional `as` overrides the object's name. */}}
{{- define "serviced-sched.metadata" -}}
name: {{ .as | default (include "serviced-sched.name" .) }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "serviced-sched.labels" . | nindent 2 }}
{{- end }}

{{- define "serviced-sched.apiHost" -}}
{{ include "serviced-sched.fullname" . }}.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{- define "serviced-sched.apiUrl" -}}
https://{{ include "serviced-sched.apiHost" . }}:{{ .Values.service.port }}
{{- end }}

{{/* The bundled members' host names, with spaces between. */}}
{{- define "serviced-sched.members" -}}
{{- $set := printf "%s-zookeeper" (include "serviced-sched.fullname" .) -}}
{{- $hosts := list -}}
{{- range until (int .Values.zookeeper.replicas) -}}
{{- $hosts = append $hosts (printf "%s-%d.%s.%s.svc.%s" $set . $set $.Release.Namespace $.Values.clusterDomain) -}}
{{- end -}}
{{- join " " $hosts -}}
{{- end }}

{{- define "serviced-sched.ensemble" -}}
{{- if .Values.zookeeper.enabled -}}
{{ include "serviced-sched.members" . | replace " " ":2181," }}:2181
{{- else -}}
{{ join "," .Values.zookeeper.externalServers }}
{{- end -}}
{{- end }}

{{/* The type of the Service that opens the API to outside hosts; empty if there is none. */}}
{{- define "serviced-sched.outsideService" -}}
{{- $type := .Values.workers.external.service.type -}}
{{- if and (eq .Values.workers.mode "external") (ne $type "None") -}}
{{ $type }}
{{- end -}}
{{- end }}

{{/* Empty unless the schedulers must ask Kubernetes for that Service's address. */}}
{{- define "serviced-sched.findsAddress" -}}
{{- if and (include "serviced-sched.outsideService" .) (not .Values.workers.external.addresses) }}true{{ end }}
{{- end }}
