{{- define "serviced-sched.secretName" -}}
{{ .Values.auth.existingSecret.name | default (printf "%s-tokens" (include "serviced-sched.fullname" .)) }}
{{- end }}

{{- define "serviced-sched.tokenKey" -}}
{{ with .Values.auth.existingSecret }}{{ if .name }}{{ .tokenKey }}{{ else }}token{{ end }}{{ end }}
{{- end }}

{{/* Empty if there is no metrics token. */}}
{{- define "serviced-sched.metricsTokenKey" -}}
{{ with .Values.auth.existingSecret }}{{ if .name }}{{ .metricsTokenKey | default "" }}{{ else }}metrics-token{{ end }}{{ end }}
{{- end }}

{{/*
The generated Secret's data: the tokens in the cluster, or else new ones. New tokens are made once for
each rendering, so that the pods' checksum covers the tokens that are stored.
*/}}
{{- define "serviced-sched.tokens" -}}
{{- if not (hasKey . "generatedTokens") -}}
{{- $existing := (lookup "v1" "Secret" .Release.Namespace (include "serviced-sched.secretName" .)).data | default dict -}}
{{- $tokens := dict -}}
{{- range list "token" "metrics-token" -}}
{{- $_ := set $tokens . (get $existing . | default (randAlphaNum 48 | b64enc)) -}}
{{- end -}}
{{- $_ := set . "generatedTokens" $tokens -}}
{{- end -}}
{{- toYaml .generatedTokens -}}
{{- end }}

{{/* Takes `root`, and `metrics` if the pod serves them. The pod's fsGroup can read it. */}}
{{- define "serviced-sched.tokenVolume" -}}
- name: tokens
  secret:
    secretName: {{ include "serviced-sched.secretName" .root | quote }}
    defaultMode: 0440
    items:
      - {key: {{ include "serviced-sched.tokenKey" .root | quote }}, path: token}
      {{- with and .metrics (include "serviced-sched.metricsTokenKey" .root) }}
      - {key: {{ quote . }}, path: metrics-token}
      {{- end }}
{{- end }}

{{- define "serviced-sched.keySecretName" -}}
{{ .Values.auth.existingSecret.name | default (printf "%s-secret-key" (include "serviced-sched.fullname" .)) }}
{{- end }}

{{/* Empty if the agents have no key for services' secrets. */}}
{{- define "serviced-sched.secretKeyKey" -}}
{{ with .Values.auth.existingSecret }}{{ if .name }}{{ .secretKeyKey | default "" }}{{ else }}secret-key{{ end }}{{ end }}
{{- end }}
