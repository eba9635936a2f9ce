{{/* What the hooks' pods, which run the command line, have in common. */}}

{{- define "serviced-sched.hookPod" -}}
{{ include "serviced-sched.pod" (dict "root" . "name" "hook" "values" (pick .Values.scheduler "nodeSelector" "tolerations")) }}
restartPolicy: Never
securityContext:
  fsGroup: 10001
{{- end }}

{{/*
Refuses a number or flag where a definition wants text, since Helm has already read 1.10 as 1.1,
0644 as 420 and no as false. Takes `value`, its `path`, and whether it lies within such `text`.
*/}}
{{- define "serviced-sched.checkText" -}}
{{- $textKeys := list "environment" "labels" "command" "entrypoint" "test" "mode" "content" "image" "user" "name" "app" "apps" "host" "pool" "source" "depends_on" "working_dir" -}}
{{- $advice := "put it in quotes, or give the whole file as a string" -}}
{{- if kindIs "map" .value -}}
  {{- range $key, $value := .value -}}
    {{- if has $key (list "true" "false") -}}
      {{- fail (printf "%s: Helm read a key as %s; %s" $.path $key $advice) -}}
    {{- end -}}
    {{- include "serviced-sched.checkText" (dict "value" $value "path" (printf "%s.%s" $.path $key) "text" (or $.text (has $key $textKeys))) -}}
  {{- end -}}
{{- else if kindIs "slice" .value -}}
  {{- range $index, $value := .value -}}
    {{- include "serviced-sched.checkText" (dict "value" $value "path" (printf "%s[%d]" $.path $index) "text" $.text) -}}
  {{- end -}}
{{- else if and .text (not (has (kindOf .value) (list "string" "invalid"))) -}}
  {{- fail (printf "%s: Helm read this as %s, which may not be what was typed; %s" .path (toJson .value) $advice) -}}
{{- end -}}
{{- end }}
