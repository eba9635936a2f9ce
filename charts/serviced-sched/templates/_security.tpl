{{/* Certificates, and the passwords to ZooKeeper. Each reaches only the pods that need it. */}}

{{- define "serviced-sched.passwordSecretName" -}}
{{ .Values.auth.existingSecret.name | default (printf "%s-passwords" (include "serviced-sched.fullname" .)) }}
{{- end }}

{{/* The Secret's key for each role, as YAML. Empty if agents do not authenticate. */}}
{{- define "serviced-sched.passwordKeys" -}}
{{- $own := .Values.auth.existingSecret -}}
{{- if not .Values.zookeeper.authentication -}}
{{- else if not $own.name -}}
{{ dict "scheduler" "scheduler-password" "worker" "worker-password" | toYaml }}
{{- else if $own.schedulerPasswordKey -}}
{{ dict "scheduler" $own.schedulerPasswordKey "worker" $own.workerPasswordKey | toYaml }}
{{- end -}}
{{- end }}

{{/*
Takes `root`, and the `name` scheduler, worker or hook. Gives, as YAML, the Secrets that such a pod
mounts: by folder, the Secret's name and, by setting, the key that holds its file.
*/}}
{{- define "serviced-sched.securityFiles" -}}
{{- $values := .root.Values -}}
{{- $folders := dict -}}
{{- with $values.tls.secret -}}
  {{- $_ := set $folders "ca" (dict "secret" . "keys" (dict "ca-file" "ca.crt")) -}}
{{- end -}}
{{- if ne .name "hook" -}}
  {{- with eq .name "scheduler" | ternary $values.tls.secret $values.tls.workerSecret -}}
    {{- $_ := set $folders "tls" (dict "secret" . "keys" (dict "tls-cert-file" "tls.crt" "tls-key-file" "tls.key")) -}}
  {{- end -}}
  {{- with $values.zookeeper.tls.secret -}}
    {{- $_ := set $folders "zookeeper-ca" (dict "secret" . "keys" (dict "zookeeper-ca-file" "ca.crt")) -}}
  {{- end -}}
  {{- with $values.zookeeper.tls.clientSecret -}}
    {{- $_ := set $folders "zookeeper-client" (dict "secret" . "keys" (dict "zookeeper-cert-file" "tls.crt" "zookeeper-key-file" "tls.key")) -}}
  {{- end -}}
  {{- with include "serviced-sched.passwordKeys" .root | fromYaml -}}
    {{- $keys := dict "zookeeper-worker-password-file" .worker -}}
    {{- if eq $.name "scheduler" -}}
      {{- $_ := set $keys "zookeeper-scheduler-password-file" .scheduler -}}
    {{- end -}}
    {{- $_ := set $folders "passwords" (dict "secret" (include "serviced-sched.passwordSecretName" $.root) "keys" $keys) -}}
  {{- end -}}
{{- end -}}
{{- toYaml $folders -}}
{{- end }}

{{/* The next three templates take the same argument as securityFiles. */}}
{{- define "serviced-sched.securitySettings" -}}
{{- range $folder, $source := include "serviced-sched.securityFiles" . | fromYaml }}
{{- range $setting, $key := $source.keys }}
{{ $setting }}: /etc/serviced-sched/{{ $folder }}/{{ $key }}
{{- end }}
{{- end }}
{{- end }}

{{- define "serviced-sched.securityMounts" -}}
{{- range $folder, $_ := include "serviced-sched.securityFiles" . | fromYaml }}
- {name: {{ $folder }}, mountPath: /etc/serviced-sched/{{ $folder }}, readOnly: true}
{{- end }}
{{- end }}

{{- define "serviced-sched.securityVolumes" -}}
{{- range $folder, $source := include "serviced-sched.securityFiles" . | fromYaml }}
- name: {{ $folder }}
  secret:
    secretName: {{ quote $source.secret }}
    {{- /* A worker's pod has no fsGroup. */}}
    defaultMode: {{ eq $.name "worker" | ternary "0444" "0440" }}
    items:
      {{- range $key := $source.keys }}
      - {key: {{ quote $key }}, path: {{ quote $key }}}
      {{- end }}
{{- end }}
{{- end }}

{{- define "serviced-sched.scheme" -}}
http{{ if .Values.tls.secret }}s{{ end }}
{{- end }}

{{/* How a hook calls the API. */}}
{{- define "serviced-sched.hookAccess" -}}
- --server={{ include "serviced-sched.apiUrl" . }}
- --token-file=/etc/serviced-sched/tokens/token
{{- if .Values.tls.secret }}
- --ca-file=/etc/serviced-sched/ca/ca.crt
{{- end }}
{{- end }}
