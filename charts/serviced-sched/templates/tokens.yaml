{{- if not .Values.auth.existingSecret.name }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "serviced-sched.metadata" (dict "root" . "name" "tokens") | nindent 2 }}
type: Opaque
data:
  {{- include "serviced-sched.tokens" . | nindent 2 }}
{{- end }}
