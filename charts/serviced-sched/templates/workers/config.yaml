{{- if ne .Values.workers.mode "external" }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "serviced-sched.metadata" (dict "root" . "name" "worker") | nindent 2 }}
data:
  agent.yaml: |
    {{- include "serviced-sched.workerSettings" . | nindent 4 }}
{{- end }}
