{{- if .Values.definitions.files }}
{{- $values := .Values.definitions }}
{{- $part := dict "root" . "name" "definitions" }}
{{- $files := dict }}
{{- range $name, $file := $values.files }}
{{- if kindIs "string" $file }}
{{- $_ := set $files (printf "%s.yaml" $name) (b64enc $file) }}
{{- else }}
{{- include "serviced-sched.checkText" (dict "value" $file "path" (printf "definitions.files.%s" $name) "text" false) }}
{{- /* As YAML, a large number would gain an exponent. The suffix avoids service.json, which is read as serviced's format. */}}
{{- $_ := set $files (printf "%s.map.json" $name) (toPrettyJson $file | b64enc) }}
{{- end }}
{{- end }}
# This is a Secret, since services' environments hold passwords.
apiVersion: v1
kind: Secret
metadata:
  {{- include "serviced-sched.metadata" $part | nindent 2 }}
type: Opaque
data:
  {{- toYaml $files | nindent 2 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "serviced-sched.metadata" $part | nindent 2 }}
  annotations:
    helm.sh/hook: post-install,post-upgrade,post-rollback
    # A failed Job is kept, so that its log can be read.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  ttlSecondsAfterFinished: 86400
  # A pod that could not start must not apply the definitions long after the release has failed.
  activeDeadlineSeconds: {{ add $values.timeoutSeconds 300 }}
  # The script does its own retrying, so the Job is retried only if its pod is lost.
  backoffLimit: 2
  podFailurePolicy:
    rules:
      - action: FailJob
        onExitCodes: {operator: In, values: [1, 2, 3]}
  template:
    metadata:
      labels:
        {{- include "serviced-sched.selector" $part | nindent 8 }}
    spec:
      {{- include "serviced-sched.hookPod" . | nindent 6 }}
      containers:
        - name: apply
          {{- include "serviced-sched.helperContainer" . | nindent 10 }}
          command:
            - /bin/sh
            - -c
            - |
              # Status 3 means that no agent or store answers yet. Any other is final.
              left={{ $values.timeoutSeconds }}
              deadline=$(($(date +%s) + left))
              until serviced-sched apply --timeout "$left" "$@"; do
                status=$?
                [ "$status" -eq 3 ] || exit "$status"
                sleep 2
                left=$((deadline - $(date +%s)))
                [ "$left" -gt 0 ] || exit "$status"
              done
            - apply
          args:
            {{- include "serviced-sched.apiAccess" . | nindent 12 }}
            {{- if $values.prune }}
            - --prune
            {{- end }}
            {{- if $values.wait }}
            - --wait
            {{- end }}
            {{- range keys $files | sortAlpha }}
            - /definitions/{{ . }}
            {{- end }}
          volumeMounts:
            - {name: definitions, mountPath: /definitions, readOnly: true}
            {{- include "serviced-sched.secretsMount" (dict "root" . "name" "hook") | nindent 12 }}
      volumes:
        {{- include "serviced-sched.secretsVolume" (dict "root" . "name" "hook") | nindent 8 }}
        - name: definitions
          secret:
            secretName: {{ include "serviced-sched.name" $part }}
            defaultMode: 0440
{{- end }}
