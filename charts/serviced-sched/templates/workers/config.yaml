{{- if ne .Values.workers.mode "external" }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "serviced-sched.metadata" (dict "root" . "name" "worker") | nindent 2 }}
data:
  agent.yaml: |
    {{- include "serviced-sched.workerSettings" . | nindent 4 }}
{{- /* The account has no Role. Its tokens only prove which pod, on which node, is asking to join. */}}
{{- include "serviced-sched.account" (dict "root" . "name" "worker") }}
{{- end }}
