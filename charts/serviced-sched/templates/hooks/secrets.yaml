{{- if include "serviced-sched.hasRbac" . }}
{{- $part := dict "root" . "name" "secrets" }}
{{- $secrets := dict }}
{{- range include "serviced-sched.credentials" . | fromYaml }}
  {{- if .generated }}
  {{- $_ := set $secrets .secret (dict "entries" (append (dig .secret "entries" list $secrets) .key)) }}
  {{- end }}
{{- end }}
{{- if not .Values.tls.secret }}
  {{- $service := include "serviced-sched.fullname" . }}
  {{- $inNamespace := printf "%s.%s" $service .Release.Namespace }}
  {{- $hosts := list (include "serviced-sched.apiHost" .) (printf "%s.svc" $inNamespace) $inNamespace $service "localhost" "127.0.0.1" }}
  {{- range .Values.workers.external.addresses }}
  {{- $hosts = append $hosts (regexReplaceAll ":[0-9]+$" . "" | trimAll "[]") }}
  {{- end }}
  {{- $hosts = concat $hosts (.Values.tls.extraHosts | default list) }}
  {{- $_ := set $secrets (include "serviced-sched.apiTlsSecret" .) (dict "hosts" $hosts) }}
{{- end }}
{{- if and .Values.zookeeper.enabled (not .Values.zookeeper.tls.secret) }}
  {{- $members := printf "*.%s-zookeeper.%s.svc.%s" (include "serviced-sched.fullname" .) .Release.Namespace .Values.clusterDomain }}
  {{- $_ := set $secrets (include "serviced-sched.zookeeperTlsSecret" .) (dict "hosts" (list $members)) }}
{{- end }}
{{- $old := include "serviced-sched.oldObjects" . | fromYaml }}
{{- $rules := list }}
{{- range $old.objects }}
{{- $rules = append $rules (dict "apiGroups" (list (eq .api "v1" | ternary "" "apps")) "resources" (list (printf "%ss" (lower .kind))) "resourceNames" (list .name) "verbs" (list "get")) }}
{{- end }}
{{- with $secrets }}
{{- /* The Job creates a Secret by server-side apply, so even `create` can be limited to these names. */}}
{{- $rules = append $rules (dict "apiGroups" (list "") "resources" (list "secrets") "resourceNames" (keys . | sortAlpha) "verbs" (list "get" "create" "patch")) }}
{{- end }}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-weight" "-1" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded,hook-failed" }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "serviced-sched.metadata" $part | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    # A failed Job is kept, so that its log can be read.
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  ttlSecondsAfterFinished: 86400
  activeDeadlineSeconds: 600
  backoffLimit: 3
  podFailurePolicy:
    rules:
      # Status 3 means that Kubernetes did not answer, which is worth another try.
      - action: FailJob
        onExitCodes: {operator: In, values: [1, 2]}
  template:
    metadata:
      labels:
        {{- include "serviced-sched.selector" $part | nindent 8 }}
    spec:
      {{- include "serviced-sched.hookPod" . | nindent 6 }}
      serviceAccountName: {{ include "serviced-sched.name" $part }}
      containers:
        - name: secrets
          {{- include "serviced-sched.helperContainer" . | nindent 10 }}
          args:
            - kubernetes
            - secrets
            - --namespace={{ .Release.Namespace }}
            - {{ dict "secrets" $secrets "old" (set $old "advice" (include "serviced-sched.upgradeAdvice" .)) | toJson | quote }}
          volumeMounts:
            {{- include "serviced-sched.accountMount" . | nindent 12 }}
      volumes:
        {{- include "serviced-sched.accountVolume" true | nindent 8 }}
{{- include "serviced-sched.account" (merge (dict "rules" $rules "annotations" $hook) $part) }}
{{- end }}
