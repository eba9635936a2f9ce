{{/*
Chart 0.1.0 cannot be upgraded by a rolling restart: a member with TLS cannot join a quorum without
it, and outside workers lose their route. So its objects must be deleted first. checks.yaml looks for
them, and so does the secrets Job, because `helm template` can look nothing up.
*/}}

{{/* The objects, as YAML. */}}
{{- define "serviced-sched.oldObjects" -}}
{{- $name := include "serviced-sched.fullname" . -}}
version: 0.1.0
objects:
  - {api: apps/v1, kind: Deployment, name: {{ $name }}-scheduler}
  - {api: apps/v1, kind: StatefulSet, name: {{ $name }}-zookeeper}
  - {api: v1, kind: Service, name: {{ $name }}-zookeeper-outside}
{{- end }}

{{- define "serviced-sched.upgradeAdvice" -}}
{{- $objects := list -}}
{{- range (include "serviced-sched.oldObjects" . | fromYaml).objects -}}
{{- $objects = append $objects (printf "%s/%s" (lower .kind) .name) -}}
{{- end -}}
This release still runs chart 0.1.0. The upgrade stops the schedulers and ZooKeeper once
{{- if eq .Values.workers.mode "external" }}, and cuts
each outside worker off until you run `serviced-sched join` on it{{ end }}.
{{- if and .Values.zookeeper.enabled (not .Values.zookeeper.persistence.enabled) }}
ZooKeeper has no claims, so that stop LOSES ITS DATA: you must `backup` before, and `restore` after.
{{- end }}
Follow "The Helm chart" in CHANGELOG.md, whose first step keeps the containers in place. Its next is:
  kubectl -n {{ .Release.Namespace }} delete --ignore-not-found --cascade=foreground {{ join " " $objects }}
{{- end }}
