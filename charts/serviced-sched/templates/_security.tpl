{{/* The Secrets, and which pods mount which of their entries. No template holds their contents. */}}

{{/*
Gives, as YAML, where each token, key and password is: its `secret`, its `key` there, and whether it
is `generated`. The chart generates each one that auth.existingSecret does not name.
*/}}
{{- define "serviced-sched.credentials" -}}
{{- $own := .Values.auth.existingSecret -}}
{{- $all := list (list "token" "tokens" $own.tokenKey) (list "secret-key" "secret-key" $own.secretKeyKey) -}}
{{- if or (not $own.name) $own.metricsTokenKey .Values.serviceMonitor.enabled -}}
  {{- $all = append $all (list "metrics-token" "tokens" $own.metricsTokenKey) -}}
{{- end -}}
{{- if .Values.zookeeper.authentication -}}
  {{- $all = append $all (list "scheduler-password" "passwords" $own.schedulerPasswordKey) -}}
  {{- $all = append $all (list "worker-password" "passwords" $own.workerPasswordKey) -}}
{{- end -}}
{{- range $all }}
{{ first . }}:
  {{- if and $own.name (last .) }}
  {secret: {{ quote $own.name }}, key: {{ quote (last .) }}, generated: false}
  {{- else }}
  {secret: {{ include "serviced-sched.fullname" $ }}-{{ index . 1 }}, key: {{ first . }}, generated: true}
  {{- end }}
{{- end }}
{{- end }}

{{/* The API's certificate for everyone but agents, which verify each other by the cluster's own CA. */}}
{{- define "serviced-sched.apiTlsSecret" -}}
{{ .Values.tls.secret | default (printf "%s-api-tls" (include "serviced-sched.fullname" .)) }}
{{- end }}

{{/* Empty if an external ensemble has no TLS. */}}
{{- define "serviced-sched.zookeeperTlsSecret" -}}
{{- $generated := .Values.zookeeper.enabled | ternary (printf "%s-zookeeper-tls" (include "serviced-sched.fullname" .)) "" -}}
{{ .Values.zookeeper.tls.secret | default $generated }}
{{- end }}

{{/*
Takes `root`, and the `name` of a kind of container. Gives, as YAML, the Secret's entry for each file
that it mounts. A scheduler's files are named for its settings.
*/}}
{{- define "serviced-sched.secretFiles" -}}
{{- $credentials := include "serviced-sched.credentials" .root | fromYaml -}}
{{- $api := include "serviced-sched.apiTlsSecret" .root -}}
{{- $files := dict -}}
{{- if ne .name "scheduler" -}}
  {{- $_ := set $files "ca" (dict "secret" $api "key" "ca.crt") -}}
{{- end -}}
{{- if ne .name "worker" -}}
  {{- $_ := set $files "token" $credentials.token -}}
{{- end -}}
{{- if has .name (list "scheduler" "admission") -}}
  {{- $_ := set $files "tls-cert" (dict "secret" $api "key" "tls.crt") -}}
  {{- $_ := set $files "tls-key" (dict "secret" $api "key" "tls.key") -}}
{{- end -}}
{{- if eq .name "scheduler" -}}
  {{- range $name, $source := $credentials -}}
    {{- $_ := set $files (hasSuffix "-password" $name | ternary (printf "zookeeper-%s" $name) $name) $source -}}
  {{- end -}}
  {{- $members := include "serviced-sched.zookeeperTlsSecret" .root -}}
  {{- with $members -}}
    {{- $_ := set $files "zookeeper-ca" (dict "secret" . "key" "ca.crt") -}}
  {{- end -}}
  {{- with .root.Values.zookeeper.tls.clientSecret | default (.root.Values.zookeeper.enabled | ternary $members "") -}}
    {{- $_ := set $files "zookeeper-cert" (dict "secret" . "key" "tls.crt") -}}
    {{- $_ := set $files "zookeeper-key" (dict "secret" . "key" "tls.key") -}}
  {{- end -}}
{{- end -}}
{{- toYaml $files -}}
{{- end }}

{{/* The next two templates take the same argument as secretFiles. */}}
{{- define "serviced-sched.secretsMount" -}}
- {name: {{ .name }}-secrets, mountPath: /etc/serviced-sched/secrets, readOnly: true}
{{- end }}

{{- define "serviced-sched.secretsVolume" -}}
- name: {{ .name }}-secrets
  projected:
    {{- /* A worker's pod has no fsGroup, and gets only a CA's certificate. */}}
    defaultMode: {{ eq .name "worker" | ternary "0444" "0440" }}
    sources:
      {{- range $file, $source := include "serviced-sched.secretFiles" . | fromYaml }}
      - secret:
          name: {{ quote $source.secret }}
          items: [{key: {{ quote $source.key }}, path: {{ $file }}}]
      {{- end }}
{{- end }}

{{/* What a container needs to call Kubernetes. Other containers of its pod do not get it. */}}
{{- define "serviced-sched.accountMount" -}}
- {name: account, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
{{- end }}

{{/* Takes whether it has the pod's token. */}}
{{- define "serviced-sched.accountVolume" -}}
- name: account
  projected:
    sources:
      - configMap:
          name: kube-root-ca.crt
          items: [{key: ca.crt, path: ca.crt}]
      {{- if . }}
      - serviceAccountToken: {path: token, expirationSeconds: 600}
      {{- end }}
{{- end }}

{{/* Takes a `part`, with any hook's `annotations`, and the `rules` of its Role if it has one. */}}
{{- define "serviced-sched.account" -}}
{{- range $kind := .rules | empty | ternary (list "ServiceAccount") (list "ServiceAccount" "Role" "RoleBinding") }}
---
apiVersion: {{ eq $kind "ServiceAccount" | ternary "v1" "rbac.authorization.k8s.io/v1" }}
kind: {{ $kind }}
metadata:
  {{- include "serviced-sched.metadata" $ | nindent 2 }}
  {{- with $.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- if eq $kind "ServiceAccount" }}
automountServiceAccountToken: false
{{- else if eq $kind "Role" }}
rules:
  {{- toYaml $.rules | nindent 2 }}
{{- else }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "serviced-sched.name" $ }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "serviced-sched.name" $ }}, namespace: {{ quote $.root.Release.Namespace }}}
{{- end }}
{{- end }}
{{- end }}

{{/* Empty if the chart may make no Role. After `--reuse-values` from an older chart there is no such value. */}}
{{- define "serviced-sched.hasRbac" -}}
{{- if dig "create" true (.Values.rbac | default dict) }}true{{ end }}
{{- end }}

{{/* How a container calls the API as its administrator. */}}
{{- define "serviced-sched.apiAccess" -}}
- --server={{ include "serviced-sched.apiUrl" . }}
- --token-file=/etc/serviced-sched/secrets/token
- --ca-file=/etc/serviced-sched/secrets/ca
{{- end }}
